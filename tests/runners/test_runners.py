"""The shipped runners, served beside generation, against sentence-transformers and transformers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import sentence_transformers
import torch
import transformers

import bentobelt
from bentobelt.cli.bench import WORDS
from runners.embedding import Embedding
from runners.seq2seq import Seq2Seq, TextToText
from tests import names
from tests.waiting import eventually

pytestmark = pytest.mark.slow

ROUNDING = 1e-3  # of 16 bits
TEXTS = [" ".join(random.Random(count).choices(WORDS, k=count)) for count in (1, 2, 5, 9, 30, 31, 90, 200)] + [
    "Ünï 🦊",
    " ",
]


def test_embeddings_match_whatever_they_were_batched_with(client):
    expected = sentence_transformers.SentenceTransformer(names.EMBEDDER, device="cpu").encode(TEXTS)

    def embed(texts, **options):
        return np.array(
            [each.embedding for each in client.embeddings.create(model=names.EMBEDDER, input=texts, **options).data]
        )

    with ThreadPoolExecutor(len(TEXTS)) as pool:
        concurrent = np.concatenate(list(pool.map(embed, TEXTS)))
    assert np.abs(concurrent - expected).max() < ROUNDING
    assert np.array_equal(embed(TEXTS), concurrent)
    assert np.array_equal(np.concatenate(list(map(embed, TEXTS))), concurrent)
    np.testing.assert_allclose(embed(TEXTS, encoding_format="float"), concurrent, atol=1e-7)
    assert client.embeddings.create(model=names.EMBEDDER, input=["river", "river stone"]).usage.total_tokens == 7
    for options in ({"texts": [[1, 2]]}, {"texts": ""}, {"texts": "a", "dimensions": 385}):
        with pytest.raises(openai.BadRequestError):
            embed(**options)


@pytest.mark.parametrize("mode", ["cls", "max", "lasttoken", "mean_sqrt_len_tokens", "weightedmean"])
def test_a_models_own_pooling_is_used_or_the_model_is_refused(tmp_path, mode):
    sentence_transformers.SentenceTransformer(names.EMBEDDER, device="cpu").save(str(tmp_path), create_model_card=False)
    file = tmp_path / "1_Pooling/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pooling_mode": mode}))
    runner = bentobelt.Runner(Embedding, init={"model": bentobelt.Model("m", str(tmp_path), "embedding")})
    if mode == "weightedmean":
        with pytest.raises(bentobelt.StartupError, match=mode):
            runner.__enter__()
        return
    with runner:
        found = [each["embedding"] for each in runner.embed.run(TEXTS)]
    expected = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert np.abs(found - expected).max() < ROUNDING


def test_reranking_orders_documents_by_the_cross_encoders_scores(server):
    query, documents = "Where do bees live?", ["Tax is due in April.", "Bees live in hives.", "Wasps build nests."]
    reply = httpx.post(f"{server.url}/v1/rerank", json={"query": query, "documents": documents, "top_n": 2}).json()
    scores = sentence_transformers.CrossEncoder(names.RERANKER, device="cpu", activation_fn=torch.nn.Sigmoid()).predict(
        [(query, each) for each in documents]
    )
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
        (1, documents[1]),
        (2, documents[2]),
    ]
    assert [each["relevance_score"] for each in reply["results"]] == pytest.approx(scores[1:].tolist(), abs=ROUNDING)


def test_classification_matches_transformers(server):
    texts = ["A joy from start to end.", "Dull."]
    reply = httpx.post(f"{server.url}/classify", json={"texts": texts}).json()
    for ours, theirs in zip(
        reply, transformers.pipeline("text-classification", names.CLASSIFIER, device="cpu")(texts), strict=True
    ):
        assert (ours["label"], ours["scores"][ours["label"]]) == (
            theirs["label"],
            pytest.approx(theirs["score"], abs=ROUNDING),
        )


def test_scores_are_bit_equal_in_any_batch(server):
    texts = [f"{text} {word}" for text in TEXTS[:5] for word in WORDS[:8]]
    with httpx.Client(base_url=server.url, timeout=60) as session:
        for route, name, rows in (
            ("/classify", "texts", texts),
            ("/score", "pairs", [["bees", text] for text in texts]),
        ):
            alone = [session.post(route, json={name: [row]}).json()[0] for row in rows]
            assert session.post(route, json={name: rows}).json() == alone


def test_generate_streams_take_turns_and_say_what_they_would_alone(server):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(names.FLAN),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(names.FLAN),
    )
    prompts = [f"Translate to German: The {animal} sleeps in the garden." for animal in ("cat", "dog", "horse", "bird")]
    expected = [
        tokenizer.decode(
            model.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=16)[0], skip_special_tokens=True
        )
        for each in prompts
    ]
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(
                pool.map(
                    lambda each: (
                        httpx.post(f"{server.url}/stream", json={"prompt": each, "max_tokens": 16}, timeout=60).text
                    ),
                    prompts,
                )
            )
            == expected
        )
    with httpx.stream(
        "POST", f"{server.url}/stream", json={"prompt": "Repeat: " + "again and " * 200, "max_tokens": 1024}
    ) as reply:
        next(reply.iter_raw())
    eventually(lambda: not any(row["running"] for row in server.get("/status")))


def test_t5_answers_completions_under_a_grammar_and_holds_no_chat(client):
    choice = {"structured_outputs": {"choice": ["positive", "negative"]}}
    for review, due in (("I loved it, a great film.", "positive"), ("I hated it, an awful film.", "negative")):
        prompt = f"Is this review positive or negative? {review}"
        assert client.completions.create(model=names.FLAN, prompt=prompt, extra_body=choice).choices[0].text == due
    with pytest.raises(openai.BadRequestError, match="no braces"):
        client.completions.create(model=names.FLAN, prompt="a", extra_body={"response_format": {"type": "json_object"}})
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model=names.FLAN, messages=[{"role": "user", "content": "a"}])


def test_dimensions_shortens_an_embedding_and_keeps_its_length(client):
    reference = sentence_transformers.SentenceTransformer(names.EMBEDDER, device="cpu")
    (found,) = client.embeddings.create(model=names.EMBEDDER, input="river", dimensions=64).data
    assert found.embedding == pytest.approx(
        reference.encode("river", truncate_dim=64, normalize_embeddings=True).tolist(), abs=ROUNDING
    )


def test_an_empty_document_is_ranked_with_the_rest(server):
    query, documents = "Where do bees live?", ["", "Bees live in hives."]
    results = httpx.post(f"{server.url}/v1/rerank", json={"query": query, "documents": documents}).json()["results"]
    reference = sentence_transformers.CrossEncoder(names.RERANKER, device="cpu", activation_fn=torch.nn.Sigmoid())
    assert [each["relevance_score"] for each in results] == pytest.approx(
        reference.predict([(query, each) for each in documents])[::-1].tolist(), abs=ROUNDING
    )


@pytest.mark.parametrize("runnable", [TextToText, Seq2Seq])
def test_a_models_own_beams_are_searched(tmp_path, runnable):
    prompt = "translate English to German: The house is wonderful, but the garden needs a lot of work."
    tokenizer = transformers.AutoTokenizer.from_pretrained(names.FLAN)
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(names.FLAN)
    inputs = tokenizer(prompt, return_tensors="pt")
    greedy, searched = (
        tokenizer.decode(network.generate(**inputs, num_beams=beams, max_new_tokens=24)[0], skip_special_tokens=True)
        for beams in (1, 4)
    )
    network.generation_config.num_beams = 4
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path)
    with bentobelt.Runner(runnable, init={"model": bentobelt.Model("m", str(tmp_path), "seq2seq")}) as runner:
        assert "".join(runner.stream.stream(prompt, 24)) == searched != greedy
