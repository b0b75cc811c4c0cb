"""How options and a model's own defaults reach the engine."""

import json

import pytest
from tokenizers import processors

import bentobelt
from tests import tiny as models

GREEDY = {"temperature": 0, "max_tokens": 12, "progress": False}


def test_seeds_repeat_and_choices_differ(llm):
    first, again, other = (
        [each.text for each in llm.generate("a", n=3, seed=seed, max_tokens=20, progress=False)] for seed in (7, 7, -7)
    )
    assert first == again
    assert len({*first, *other}) == 6


def test_the_choices_of_one_request_share_its_prompt_and_a_salt_keeps_others_out(llm):
    (prompt,) = models.texts(65)
    assert [each.cached_tokens for each in llm.generate([prompt], n=3, cache_salt="one", **GREEDY)] == [0, 64, 64]
    assert [llm.generate([prompt], cache_salt=salt, **GREEDY)[0].cached_tokens for salt in ("two", "one")] == [0, 64]


def test_min_tokens_and_ignore_eos_put_off_the_end(llm):
    eager = GREEDY | {"logit_bias": {0: 100}}
    results = [llm.generate("a", **eager, **options)[0] for options in ({}, {"min_tokens": 5}, {"ignore_eos": True})]
    assert [(len(each.tokens), each.finish_reason) for each in results] == [(1, "stop"), (6, "stop"), (12, "length")]


def test_a_prompt_is_scored_as_transformers_scores_it(llm):
    (prompt,) = models.texts(300)
    (result,) = llm.generate([prompt], echo=True, logprobs=3, max_tokens=0, progress=False)
    expected = models.reference(models.build("llama"), prompt).log_softmax(1)[:-1]
    assert [each.logprob for each in result.prompt_logprobs] == pytest.approx(
        expected[range(299), prompt[1:]].tolist(), abs=1e-4
    )
    assert [[token for token, _ in each.top] for each in result.prompt_logprobs] == expected.topk(3).indices.tolist()
    assert (result.tokens, result.logprobs, result.finish_reason) == ([], [], "length")


def test_generation_config_gives_defaults_and_end_tokens_and_bos_is_never_doubled(tmp_path):
    models.save(models.build("llama"), tmp_path)
    tokenizer = models.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", 1)]
    )
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"top_k": 1, "eos_token_id": [8, 9], "max_new_tokens": 7})
    )
    with bentobelt.LLM(tmp_path) as llm:
        assert (
            len({each.text for each in llm.generate("a", n=4)})
            == 1
            < len({each.text for each in llm.generate("a", n=4, top_k=0)})
        )
        assert len(llm.generate("a", ignore_eos=True)[0].tokens) == 7
        assert [llm.generate("a", logit_bias={end: 100})[0].tokens for end in (0, 8, 9)] == [[0], [8], [9]]
        assert [each.prompt_tokens for each in llm.generate(["a", "<|start|>a"])] == [2, 2]
        rendered = "<|start|>user\na<|end|>\n<|start|>assistant\n"
        assert llm.chat([{"role": "user", "content": "a"}])[0].prompt_tokens == len(models.backend().encode(rendered))
        with pytest.raises(bentobelt.InvalidRequest, match="empty"):
            llm.generate("")


@pytest.mark.parametrize(
    ("stop", "count", "reason"),
    [
        ("[TOOL_CALLS]", 1, "stop"),
        ("[TOOL_CALLS][TOOL_CALLS]", 2, "stop"),
        ("TOOL", 12, "length"),
        ("x[TOOL_CALLS]", 12, "length"),
    ],
)
def test_a_stop_string_may_spell_out_special_tokens_which_never_show(llm, stop, count, reason):
    (result,) = llm.generate("a", logit_bias={2: 100}, stop=stop, **GREEDY)
    assert (result.text, len(result.tokens), result.finish_reason) == ("", count, reason)


def test_a_stop_token_ends_the_output_even_where_the_models_own_do_not(llm):
    (result,) = llm.generate("a", logit_bias={70: 100}, stop_token_ids=[70], ignore_eos=True, **GREEDY)
    assert (result.tokens, result.text, result.finish_reason) == ([70], "", "stop")
