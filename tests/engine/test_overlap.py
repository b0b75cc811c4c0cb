"""Launching a step before the last has ended changes no answer."""

import math
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from adaptive_batching.tokens.limits import Limits
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.engine.speculation.speculator import Speculator
from tests import tiny
from tests.engine.late import LateDevice

PENALIZED = SamplingParams(temperature=0, frequency_penalty=0.5, repetition_penalty=1.2)
ENDS = frozenset(range(0, 333, 40))


def engine_for(model, speculator=None, **limits):
    return Engine(model, tiny.backend(), Limits(**limits), speculator=speculator)


def crowd():
    texts = tiny.texts(5, 16, 31, 40, 9, 70)
    return [
        Request(texts[0], 40, PENALIZED, top_logprobs=2),
        Request(texts[1], 17, SamplingParams(seed="1", top_k=20)),
        Request(texts[2], 1, PENALIZED),
        Request(texts[3], 0, PENALIZED, top_logprobs=1, wants_prompt_logprobs=True),
        Request(texts[4], 90, SamplingParams(seed="2", top_k=20), end_tokens=ENDS, min_tokens=6, open_ended=True),
        Request(texts[5], 60, PENALIZED, stop=["e"], open_ended=True),
    ]


def finish(engine, requests, between_steps=lambda _: None):
    """Each one's tokens, text, finish reason and logprobs. A request joins at every step."""
    outputs = defaultdict(list)
    waiting = list(requests)
    while waiting or engine.seconds_until_work() < math.inf:
        if waiting:
            engine.add(waiting.pop(0))
        for output in engine.step().outputs:
            outputs[output.request].append(output.checked())
        between_steps(outputs)
    assert engine.scheduler.cache.pool.free == engine.scheduler.cache.pool.count
    return [summary(outputs[each]) for each in requests]


def summary(outputs):
    scores = [score for output in outputs for score in output.prompt_logprobs + output.logprobs]
    return {
        "tokens": [token for output in outputs for token in output.tokens],
        "text": "".join(output.text for output in outputs),
        "finish": outputs[-1].finish,
        "scores": pytest.approx([score.logprob for score in scores], abs=1e-3),
    }


def assert_same(found, expected):
    for own, other in zip(found, expected, strict=True):
        assert own | {"scores": own["scores"].expected} == other


@pytest.fixture
def device(monkeypatch):
    return LateDevice(monkeypatch)


def test_each_step_is_launched_before_the_last_is_waited_for_and_is_waited_for_once(device):
    finish(engine_for(device.model), [Request([5, 6], 4, PENALIZED, top_logprobs=1)])
    assert device.log == ["forward", "forward", "wait", "forward", "wait", "forward", "wait", "wait"]


def test_answers_are_the_same_and_so_is_what_the_prefix_cache_keeps(device):
    expected = finish(engine_for(device.serial), crowd())
    engine = engine_for(device.model, step_tokens=29, max_running=8)
    assert_same(finish(engine, crowd()), expected)
    again = Request([*crowd()[0].prompt, *expected[0]["tokens"]], 5, PENALIZED, top_logprobs=0)
    cached = engine.scheduler.totals.cached
    assert_same(finish(engine, [again]), finish(engine_for(device.serial), [again]))
    assert engine.scheduler.totals.cached - cached == 32


def test_a_sequence_may_be_preempted_while_its_token_is_pending(monkeypatch):
    device = LateDevice(monkeypatch, cache_tokens=320)
    asked = [Request(text, 200, PENALIZED, open_ended=True, stop=["unsaid"]) for text in tiny.texts(9, 10)]
    engine = engine_for(device.model)
    assert_same(finish(engine, asked), finish(engine_for(device.serial), asked))
    assert engine.scheduler.totals.preemptions


def test_a_request_may_be_cancelled_or_paused_while_its_step_runs(device):
    first, second, *_ = crowd()
    expected = finish(engine_for(device.serial), [first])
    engine = engine_for(device.model)

    def meddle(outputs):
        engine.pause(first)
        engine.resume(first)
        if len(outputs[second]) == 3:
            engine.cancel(second)

    kept, cancelled = finish(engine, [first, second], meddle)
    assert_same([kept], expected)
    assert (len(cancelled["tokens"]), cancelled["finish"]) == (3, None)


def test_a_launch_that_fails_loses_nothing_of_the_step_before(device):
    expected = finish(engine_for(device.serial), crowd())
    forward = device.model.decoder.forward
    calls = iter(range(10**6))

    def sometimes_failing(spans):
        if next(calls) % 5 == 3 and len(spans) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return forward(spans)

    device.model.decoder.forward = sometimes_failing
    assert_same(finish(engine_for(device.model), crowd()), expected)


def test_steps_stop_overlapping_only_while_drafts_are_worth_more(device):
    now = [0.0]
    forward = device.model.decoder.forward

    def timed(spans):
        now[0] += 1 + sum(len(span.tokens) for span in spans) / 100
        return forward(spans)

    device.model.decoder.forward = timed
    engine = Engine(device.model, tiny.backend(), Limits(), lambda: now[0], Speculator())
    engine.warm_up()
    repeating = Request([7] * 20, 100, SamplingParams(logit_bias={7: 100}))
    device.log.clear()
    assert finish(engine, [repeating])[0]["tokens"] == [7] * 100
    assert device.log.count("forward") < 15
    device.log.clear()
    finish(engine, [replace(repeating, sampling=SamplingParams(presence_penalty=99), max_tokens=20)])
    assert device.log[:3] == ["forward", "forward", "wait"]
