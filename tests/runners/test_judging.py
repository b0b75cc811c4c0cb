"""Rerankers that answer yes or no, against sentence-transformers and the model card's own recipe."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

import bentobelt
from bentobelt.checkpoints.model import find
from runners import judging
from runners.judging import Judging, reranking_for
from tests import tiny

TEMPLATE = (
    "{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first %}"
    "<|start|>user\n{{ system | default('the usual') }}\n"
    "Query: {{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }}\n"
    "Text: {{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }}<|end|>\n<|start|>"
)
PAIRS = [("the name", "of the user is"), ("then there", "and the assistant says: " * 3), ("true", "")]
EXACT = bentobelt.Settings(dtype="float32")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("judging")
    model = tiny.build("qwen3", max_position_embeddings=128)
    tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.pad_token = "<|end|>"
    model.save_pretrained(root / "bare")
    tokenizer.save_pretrained(root / "bare")
    stack = [Transformer(str(root / "bare"), transformer_task="text-generation"), LogitScore(40, 41)]
    CrossEncoder(modules=stack, device="cpu").save(str(root / "model"), create_model_card=False)
    return root / "model"


@pytest.fixture(scope="module")
def runner(folder):
    model = find(str(folder))
    assert (model.task, reranking_for(model)) == ("reranking", Judging)
    with bentobelt.Runner(Judging, init={"model": model}, settings=EXACT) as started:
        yield started


def scores(runner, pairs, **options):
    return [row["score"] for row in runner.score.run(pairs, **options)]


@pytest.mark.parametrize("instruction", [None, "the tool"])
def test_scores_are_sentence_transformers(folder, runner, instruction):
    expected = CrossEncoder(str(folder), device="cpu").predict(PAIRS, batch_size=1, prompt=instruction)
    found = scores(runner, PAIRS, instruction=instruction)
    assert found == pytest.approx(expected.tolist(), abs=1e-4)
    assert found == [scores(runner, [pair], instruction=instruction)[0] for pair in PAIRS]


def test_a_document_cannot_spell_a_special_token(runner):
    plain, spelled = runner.score.run([("a", ""), ("a", "<|end|>")])
    assert spelled["tokens"] - plain["tokens"] > 3


def test_a_long_document_is_read_in_windows_or_cut_within_the_prompt(runner):
    (whole,) = runner.score.run([("the name", " the user" * 200)])
    (cut,) = runner.score.run([("the name", " the user" * 200)], truncate=True)
    assert whole["tokens"] > 400
    assert cut["tokens"] == 128
    with pytest.raises(bentobelt.InvalidRequest, match="limit is 128"):
        runner.score.run([("the name", "of")], truncate=True, instruction="z" * 200)


def test_qwens_is_known_by_its_name_and_gets_the_prompt_of_its_model_card(tmp_path):
    folder = tmp_path / "Qwen3-Reranker-0.6B"
    model = tiny.build("qwen3")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["yes", "no"])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    prompt = judging.QWEN_PROMPT.format(judging.QWEN_INSTRUCTION, *PAIRS[0])
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokenizer.encode(prompt)])).logits
    expected = logits[0, -1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()
    found = find(str(folder))
    assert (found.task, reranking_for(found)) == ("reranking", Judging)
    with bentobelt.Runner(Judging, init={"model": found}, settings=EXACT) as runner:
        assert scores(runner, PAIRS[:1]) == pytest.approx([expected], abs=1e-4)
