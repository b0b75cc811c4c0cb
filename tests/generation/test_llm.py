import json
import logging
from typing import Annotated

import pydantic
import pytest
from tokenizers import processors

import bentobelt
from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.sequence import Sequence
from adaptive_batching.tokens.step import Limits
from bentobelt.engine.loop import Report
from bentobelt.generation.inbox import MAX_TAKEN
from bentobelt.generation.monitor import Monitor
from bentobelt.generation.options import TextOptions, parse
from tests import tiny as models
from tests.waiting import eventually

GREEDY = {"temperature": 0, "max_tokens": 12, "progress": False}


def test_results_come_in_order_with_a_progress_bar_even_past_the_queues_limit(tiny, llm, capsys):
    prompts = [f"prompt {index}" * (1 + index % 5) for index in range(20)]
    with bentobelt.LLM(tiny, max_running=2, max_waiting=4) as small:
        texts = [result.text for result in small.generate(prompts, **GREEDY | {"progress": True})]
    assert texts == [llm.generate(prompt, **GREEDY)[0].text for prompt in prompts]
    assert "20/20" in capsys.readouterr().err


def test_chat_takes_one_conversation_or_several(llm):
    first, second = ([{"role": role, "content": "hello"}] for role in ("system", "developer"))
    expected = llm.generate("<|start|>system\nhello<|end|>\n<|start|>assistant\n", **GREEDY)[0].tokens
    assert [result.tokens for result in llm.chat(first, **GREEDY) + llm.chat([first, second], **GREEDY)] == [
        expected
    ] * 3


def test_a_bad_prompt_is_named_before_any_runs(llm):
    with pytest.raises(bentobelt.InvalidRequest, match="item 1: prompt is empty"):
        llm.generate(["fine", ""])
    with pytest.raises(bentobelt.InvalidRequest, match="temperatur: this parameter is not supported"):
        llm.generate("fine", temperatur=0)


def test_a_result_that_fails_its_class_loses_no_other(llm):
    class Answer(pydantic.BaseModel):
        yes: Annotated[bool, pydantic.AfterValidator(lambda value: value or int("no"))]

    with pytest.warns(UserWarning, match="of 16 results have an error"):
        results = llm.generate("a", response_format=Answer, n=16, seed=0, temperature=9, progress=False)
    assert {(result.parsed is None, result.error is None) for result in results} == {(True, False), (False, True)}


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


def test_a_status_line_is_logged_while_there_is_work(caplog):
    scheduler, now = Scheduler(Limits(max_running=1), BlockPool(10, 16)), [0.0]
    monitor = Monitor("model", scheduler, lambda: now[0])
    for _ in range(3):
        scheduler.add(Sequence([1] * 20, 5), 0)
    scheduler.commit(scheduler.schedule(0), 1)
    with caplog.at_level(logging.INFO):
        for now[0] in (100, 102, 105):
            monitor.record(Report())
    assert caplog.messages == [
        "model: prompt 4 tokens/s, output 0 tokens/s, running 1, waiting 2 (2 for slots), "
        "cache use 20%, cache hits 0%, preemptions 0"
    ]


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


def test_a_stream_that_nobody_reads_gives_up_its_slots_and_later_goes_on_unchanged(tiny):
    options = parse(TextOptions, {"n": 4, "seed": 0, "max_tokens": 400, "ignore_eos": True, "logprobs": 1})

    def scores(batches):
        outputs = [each for news in batches for each in news]
        return [
            [score for index, output in outputs if index == choice for score in output.logprobs] for choice in range(4)
        ]

    with bentobelt.LLM(tiny, max_running=2) as llm:
        expected = scores(llm._runner.outputs.stream(llm._prompter.text_requests("a", options)))
        unread = llm._runner.outputs.stream(llm._prompter.text_requests("a", options))
        first = next(unread)
        status = llm._runner._replicas[0].lanes["outputs"].status
        eventually(lambda: status()["waiting"]["slow_reader"] == 4)
        assert (status()["running"], status()["cache_use"]) == (0, 0)
        assert status()["output_tokens"] - 1600 < 400
        assert llm.generate("b", **GREEDY)[0].tokens
        rest = list(unread)
    assert max(map(len, rest)) <= MAX_TAKEN
    assert scores([first, *rest]) == expected


def test_a_full_queue_turns_away_a_stream_that_nobody_reads_before_anyone_else(tiny):
    options = parse(TextOptions, {"n": 2, "max_tokens": 400, "ignore_eos": True})
    with bentobelt.LLM(tiny, max_running=1, max_waiting=1) as llm:
        unread = llm._runner.outputs.stream(llm._prompter.text_requests("a", options))
        next(unread)
        eventually(lambda: llm._runner._replicas[0].lanes["outputs"].status()["waiting"]["slow_reader"] == 2)
        assert llm.generate("b", **GREEDY)[0].tokens
        assert [type(output.error) for news in unread for _, output in news if output.error] == [bentobelt.Overloaded]
