"""Each family that sees images, against transformers' own processor and model."""

import pytest
import torch

import bentobelt
from tests import vision
from tests.vision import asking, picture

PROMPTS = [
    ("the name", picture(90, 60), "of the user is"),
    (picture(40, 100, seed=1), picture(33, 33, seed=2), "then", picture(120, 50, seed=3), "there"),
    ("and the assistant says",),
]
OPTIONS = {
    "max_tokens": 4,
    "temperature": 0,
    "logprobs": True,
    "top_logprobs": 8,
    "ignore_eos": True,
    "progress": False,
}


def assert_as_transformers(location, model, processor, tolerance=2e-4, **settings):
    with bentobelt.LLM(location, dtype="float32", max_running=4, **settings) as llm:
        results = llm.chat([asking(*parts) for parts in PROMPTS], **OPTIONS)
    for parts, result in zip(PROMPTS, results, strict=True):
        inputs = vision.inputs_of(processor, *parts)
        assert result.prompt_tokens == inputs["input_ids"].shape[1]
        expected = vision.logprobs_of(model, inputs, result.tokens)
        for row, found in zip(expected, result.logprobs, strict=True):
            tokens, logprobs = zip(*found.top, strict=True)
            torch.testing.assert_close(torch.tensor(logprobs), row[list(tokens)], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", vision.KINDS)
def test_images_of_several_shapes_in_one_batch_and_cut_across_steps(kind, tmp_path):
    model, processor = vision.save(kind, tmp_path)
    assert_as_transformers(tmp_path, model, processor)
    assert_as_transformers(tmp_path, model, processor, step_tokens=80 if "gemma" in kind else 21)
