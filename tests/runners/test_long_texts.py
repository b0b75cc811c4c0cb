"""Texts past a model's limit are refused, cut when asked, or read in windows."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import sentence_transformers
import torch
import transformers

import bentobelt
from runners.classification import Classification
from runners.tokens import windows
from tests import names, tiny

FILLER = "The committee met again and talked about the parking lot. " * 80  # 880 tokens
QUERY = "What is the code of the safe?"


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as session:
        yield session


@pytest.fixture(scope="module")
def cross_encoder():
    return sentence_transformers.CrossEncoder(names.RERANKER, device="cpu", activation_fn=torch.nn.Identity())


@pytest.mark.parametrize(
    ("route", "field", "limit"),
    [("/v1/embeddings", "input", 256), ("/embed", "texts", 256), ("/classify", "texts", 512)],
)
def test_a_text_over_the_limit_is_refused_by_its_place_and_harms_no_other_caller(http, route, field, limit):
    fitting = "word " * (limit - 2)
    bodies = [{field: ["a", fitting]}, {field: ["a"] * 70 + [fitting + "word"]}] * 3
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda body: http.post(route, json=body), bodies))
    assert [reply.status_code for reply in replies] == [200, 400] * 3
    error = replies[1].json()["error"]
    assert error["param"] == f"{field}.70"
    assert f"{field}.70: it takes {limit + 1} tokens, and this model's limit is {limit}" in error["message"]
    assert http.post(route, json={field: ["a", fitting + "more"], "truncate": True}).json() == replies[0].json()


def test_a_long_document_gets_the_score_of_its_best_window(http, cross_encoder):
    telling = FILLER + "The code of the safe is 4711."
    first, second = http.post("/rerank", json={"query": QUERY, "texts": [FILLER, telling], "raw_scores": True}).json()
    assert first["index"] == 1
    assert first["score"] > second["score"] + 5
    tokens = cross_encoder.tokenizer.tokenize(telling)
    last_window = cross_encoder.tokenizer.convert_tokens_to_string(tokens[-(512 - 3 - 8) :])
    assert first["score"] == pytest.approx(cross_encoder.predict([(QUERY, last_window)])[0], abs=0.02)


@pytest.mark.parametrize(
    ("query", "text"), [(QUERY, FILLER), (FILLER, "4711"), (FILLER, FILLER + "!"), (FILLER + "?", FILLER)], ids=len
)
def test_truncate_cuts_a_pair_as_its_tokenizer_would_or_refuses_it(http, cross_encoder, query, text):
    body = {"query": query, "texts": ["", text], "raw_scores": True}
    scores = {each["index"]: each["score"] for each in http.post("/rerank", json=body | {"truncate": True}).json()}
    assert scores[1] == pytest.approx(cross_encoder.predict([(query, text)])[0], abs=0.02)
    refusal = http.post("/rerank", json=body | {"texts": [text], "truncate": False})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "texts.0")
    assert ("shorten the query" in http.post("/rerank", json=body).text) == (query != QUERY)


def test_max_tokens_per_doc_cuts_each_document_first(http):
    def results(document, **options):
        return http.post("/v2/rerank", json={"query": QUERY, "documents": [document], **options}).json()["results"]

    assert results(FILLER + "The code is 4711.", max_tokens_per_doc=3) == results("The committee met")


def test_windows_are_full_overlap_and_leave_nothing_out():
    chance = random.Random(0)
    for _ in range(200):
        size = chance.randint(4, 40)
        own = list(range(chance.randint(size, 200)))
        found = list(windows(own, size))
        assert {len(each) for each in found} == {size}
        assert (found[0][0], found[-1][-1]) == (0, own[-1])
        assert all(before[0] < after[0] <= before[-1] for before, after in itertools.pairwise(found))


def test_roberta_can_use_two_positions_less_than_it_has_and_the_setting_cuts(tmp_path):
    shape = tiny.SHAPE | {"max_position_embeddings": 34, "pad_token_id": 1}
    transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**shape)).save_pretrained(tmp_path)
    tiny.tokenizer(None).save_pretrained(tmp_path)
    init = {"model": bentobelt.Model("m", str(tmp_path), "classification")}
    with bentobelt.Runner(Classification, init=init, settings=bentobelt.Settings(truncate=True)) as runner:
        assert runner.classify.run(["x" * 99]) == runner.classify.run(["x" * 32], truncate=False)
        with pytest.raises(bentobelt.InvalidRequest, match="33 tokens, and this model's limit is 32"):
            runner.classify.run(["x" * 33], truncate=False)
