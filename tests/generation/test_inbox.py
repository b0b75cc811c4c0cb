"""Streams that nobody reads."""

import pytest

import bentobelt
from bentobelt.generation.inbox import MAX_TAKEN
from bentobelt.generation.options import TextOptions
from bentobelt.generation.validation import parse
from bentobelt.runtime.runner import served_model_of
from tests.waiting import eventually

GREEDY = {"temperature": 0, "max_tokens": 12, "progress": False}


@pytest.mark.slow
def test_a_stream_that_nobody_reads_gives_up_its_slots_and_later_goes_on_unchanged(tiny):
    options = parse(TextOptions, {"n": 4, "seed": 0, "max_tokens": 400, "ignore_eos": True, "logprobs": 1})

    def logprobs(stream):
        outputs = [each for taken in stream for each in taken]
        return [
            [each for index, output in outputs if index == choice for each in output.logprobs] for choice in range(4)
        ]

    with bentobelt.LLM(tiny, max_running=2, speculation="off") as llm:  # drafts would finish it in a few outputs
        expected = logprobs(llm._runner.outputs.stream(llm._prompter.text_requests("a", options)))
        unread = llm._runner.outputs.stream(llm._prompter.text_requests("a", options))
        first = next(unread)
        status = served_model_of(llm._runner).replicas[0].lanes["outputs"].status
        eventually(lambda: status()["waiting"]["slow_reader"] == 4)
        assert (status()["running"], status()["cache_use"]) == (0, 0)
        assert status()["output_tokens"] - 1600 < 400
        assert llm.generate("b", **GREEDY)[0].tokens
        rest = list(unread)
    assert max(map(len, rest)) <= MAX_TAKEN
    assert logprobs([first, *rest]) == expected


def test_a_full_queue_turns_away_a_stream_that_nobody_reads_before_anyone_else(tiny):
    options = parse(TextOptions, {"n": 2, "max_tokens": 400, "ignore_eos": True})
    with bentobelt.LLM(tiny, max_running=1, max_waiting=1, speculation="off") as llm:
        unread = llm._runner.outputs.stream(llm._prompter.text_requests("a", options))
        next(unread)
        eventually(
            lambda: served_model_of(llm._runner).replicas[0].lanes["outputs"].status()["waiting"]["slow_reader"] == 2
        )
        assert llm.generate("b", **GREEDY)[0].tokens
        assert [type(output.error) for taken in unread for _, output in taken if output.error] == [bentobelt.Overloaded]
