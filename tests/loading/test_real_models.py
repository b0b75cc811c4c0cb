import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bentobelt
from bentobelt.checkpoints.model import Model, find
from tests import names
from tests import tiny as models
from tests.loading.checks import CHUNK, loaded

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (names.SMOLLM, "generation"),
        (names.EMBEDDER, "embedding"),
        (names.RERANKER, "reranking"),
        (names.CLASSIFIER, "classification"),
        (names.FLAN, "seq2seq"),
        ("distilbert/distilgpt2", "generation"),
    ],
)
def test_the_kind_of_a_model_is_told_from_its_files(model, task):
    assert find(model) == Model(model, model, task)


@pytest.mark.parametrize("name", [names.SMOLLM, "distilbert/distilgpt2"])
def test_a_real_models_greedy_text_matches_transformers(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    story = tokenizer.encode(
        "The lighthouse keeper counted the ships as they passed, and wrote their names in a book. " * 4
    )
    prompts = [story[:length] for length in (11, 40, 47)]
    expected = [
        model.generate(torch.tensor([each]), max_new_tokens=12, do_sample=False)[0, len(each) :].tolist()
        for each in prompts
    ]
    with bentobelt.LLM(name, dtype="float32", max_running=4, step_tokens=20) as llm:
        alone = [llm.generate([prompt], max_tokens=12, temperature=0, cache_salt=str(prompt))[0] for prompt in prompts]
        together = llm.generate(prompts, max_tokens=12, temperature=0)
    assert [each.tokens for each in alone] == [each.tokens for each in together] == expected
    assert [each.text for each in together] == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_the_default_dtype_errs_less_than_transformers_bfloat16():
    text = AutoTokenizer.from_pretrained(names.SMOLLM).encode(
        "A river runs to the sea, and the sea is never full. " * 4
    )
    exact = models.reference(AutoModelForCausalLM.from_pretrained(names.SMOLLM, dtype=torch.float32), text)
    rounded = models.reference(AutoModelForCausalLM.from_pretrained(names.SMOLLM, dtype=torch.bfloat16), text)
    for dtype, share in (("auto", 1), ("int16", 0.1)):
        (ours,) = models.chunked_logits(loaded(names.SMOLLM, dtype=dtype).decoder, [text], CHUNK, [40])
        assert (ours - exact).abs().max() <= share * (rounded - exact).abs().max()
