"""Recurrent state under all that the engine does to a sequence, and the prefix cache of such a model."""

import functools
import math
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from adaptive_batching.tokens.limits import Limits
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.engine.speculation.draft_model import DraftModel
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.loading.loader import LoadedModel, LoadOptions, load
from tests import tiny
from tests.engine.test_speculation import Clock, Gambler
from tests.loading.architectures import ARCHITECTURES

HYBRIDS = ["qwen3_5_moe_text", "nemotron_h", "lfm2", "nemotron_h/latent"]
END = 0  # of a message


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def loaded(name, dtype="float32"):
        model = tiny.build(name.partition("/")[0], **ARCHITECTURES[name][1] | {"max_position_embeddings": 2048})
        folder = tiny.save(model, tmp_path_factory.mktemp("hybrid"))
        return load(str(folder), LoadOptions(dtype=dtype, threads=2, cache_tokens=8192, state_slots=64))

    return loaded


def engine_of(model, cache_tokens=8192, state_slots=64, **limits):
    capacity = replace(model.capacity, cache_tokens=cache_tokens, state_slots=state_slots)
    return Engine(replace(model, capacity=capacity), tiny.backend(), Limits(**limits))


def run(engine, requests):
    """Each one's tokens, logprobs, and prompt tokens that were cached."""
    outputs = defaultdict(list)
    for request in requests:
        engine.add(request)
    while engine.seconds_until_work() < math.inf:
        for output in engine.step().outputs:
            outputs[output.request].append(output.checked())
    return [collected(outputs[request]) for request in requests]


def collected(outputs):
    tokens = [token for output in outputs for token in output.tokens]
    logprobs = [each for output in outputs for each in output.prompt_logprobs + output.logprobs]
    return tokens, logprobs, outputs[-1].cached_tokens


class Failing:
    """Some steps fail once they have written all their states, as does a step whose sampling fails."""

    def __init__(self, decoder, chance):
        self.failures = 0
        self._decoder = decoder
        self._chance = chance

    def __getattr__(self, name):
        return getattr(self._decoder, name)

    def forward(self, spans):
        logits = self._decoder.forward(spans)
        if len(spans) > 1 and self._chance.random() < 0.1:
            self.failures += 1
            raise self._chance.choice([RuntimeError("a fault"), torch.OutOfMemoryError("out of memory")])
        return logits


@pytest.mark.parametrize("seed", range(8))
def test_a_hybrids_answers_are_bit_equal_to_the_same_requests_alone(model_of, seed):
    """Over random arrivals, chunk sizes, shared prefixes, preemptions, pauses, drafts and failed steps."""
    chance = random.Random(seed)
    model = model_of(HYBRIDS[seed % len(HYBRIDS)], "float32" if seed < len(HYBRIDS) else "int4")
    stem = [chance.choice([END, *range(3, 40)]) for _ in range(150)]
    requests = [
        Request(
            prompt=stem[: chance.choice([0, 64, 70, 150])] + chance.choices(range(3, 300), k=chance.choice([1, 9, 60])),
            max_tokens=chance.randint(1, 170),
            sampling=SamplingParams(seed=str(index), top_k=40),
            open_ended=True,
            end_tokens=frozenset([END]),
            top_logprobs=2,
            wants_prompt_logprobs=index == 3,
            bulk=index == 5,
        )
        for index in range(14)
    ]
    expected = {request: run(engine_of(model), [request])[0][:2] for request in requests}

    failing = Failing(model.decoder, chance)
    limits = {"max_running": 8, "step_tokens": chance.randint(24, 200)}
    engine = engine_of(replace(model, decoder=failing), 416, state_slots=chance.choice([9, 16, 40]), **limits)
    engine._speculator = Gambler(chance, {request: tokens for request, (tokens, _) in expected.items()})
    outputs = defaultdict(list)
    arriving = list(requests)
    paused = []
    while arriving or paused or engine.seconds_until_work() < math.inf:
        while arriving and chance.random() < 0.4:
            engine.add(arriving.pop())
        if paused and chance.random() < 0.3:
            engine.resume(paused.pop())
        elif chance.random() < 0.2:
            answering = [request for request, own in outputs.items() if not own[-1].finish]
            paused.append(chance.choice(answering or requests))
            engine.pause(paused[-1])
        for output in engine.step().outputs:
            outputs[output.request].append(output.checked())

    assert {request: collected(outputs[request])[:2] for request in requests} == expected
    totals = engine.scheduler.totals
    assert failing.failures
    assert totals.recomputed
    assert 0 < totals.accepted < totals.drafted
    for pool in (engine.scheduler.cache.pool, engine.scheduler.cache.states.pool):
        assert pool.free == pool.count


def test_steps_that_overlap_give_a_hybrid_the_same_answers():
    """As on a GPU, where a step is planned before the tokens of the one before it are known."""
    capacity = Capacity(cache_tokens=2048, context=512, step_tokens=64, sequences=4, state_slots=12)
    kernels = ReferenceBackend(torch.float32, torch.device("cpu"))
    decoder = tiny.tuned(tiny.build("lfm2", **ARCHITECTURES["lfm2"][1]), kernels, capacity)
    serial = LoadedModel(decoder, TorchSampler(), capacity, tiny.VOCABULARY, [END], "tuned")
    requests = [ask(message(130, 1) + message(length, length), 40) for length in (5, 20, 50)]
    limits = {"cache_tokens": 2048, "state_slots": 12, "step_tokens": 64, "max_running": 4}
    expected = run(engine_of(serial, **limits), requests)
    assert run(engine_of(replace(serial, feed=kernels.feed), **limits), requests) == expected


def ask(prompt, max_tokens=70, **fields):
    sampling = SamplingParams(temperature=0)
    return Request(prompt, max_tokens, sampling, min_tokens=max_tokens, end_tokens=frozenset([END]), **fields)


def message(length, seed):
    return [*random.Random(seed).choices(range(3, 300), k=length - 1), END]


@pytest.fixture
def engine(model_of):
    return engine_of(model_of("qwen3_5_moe_text"))


def is_within_a_block(engine, cached, shared, margin=0):
    return shared - margin - engine.scheduler.cache.block_size <= cached <= shared


def test_the_next_turn_hits_if_it_keeps_the_answer(engine):
    first = message(300, 1)
    [(answer, _, _)] = run(engine, [ask(first, 200)])
    [(_, _, cached)] = run(engine, [ask(first + answer + message(50, 2))])
    assert is_within_a_block(engine, cached, 500)


@pytest.mark.parametrize("length", [300, 321, 322, 328])
def test_the_next_turn_hits_if_the_template_drops_the_reasoning_and_what_opened_it(engine, length):
    first = message(length - 2, 1)
    run(engine, [ask([*first, 7, 8])])
    [(_, _, cached)] = run(engine, [ask(first + message(20, 2) + message(50, 3))])
    assert is_within_a_block(engine, cached, length, margin=8)


def test_an_agent_hits_the_system_prompt_of_one_that_has_ended(engine):
    system = message(410, 1)
    run(engine, [ask(system + message(700, 2))])
    [(_, _, cached)] = run(engine, [ask(system + message(90, 3))])
    assert is_within_a_block(engine, cached, len(system))


def test_agents_that_arrive_together_read_their_shared_text_once(engine):
    shared = message(900, 1)[:-1]
    results = run(engine, [ask(shared + message(100, seed)) for seed in range(2, 6)])
    assert results[0][2] == 0
    assert all(is_within_a_block(engine, cached, len(shared)) for _, _, cached in results[1:])


def test_where_two_prompts_were_seen_to_fork_a_third_hits(engine):
    shared = message(200, 1)[:-1]
    cached = [run(engine, [ask(shared + message(200, seed))])[0][2] for seed in range(2, 5)]
    assert is_within_a_block(engine, cached[2], len(shared))


def test_an_edited_message_hits_near_where_it_starts(engine):
    messages = [message(130, seed) for seed in range(12)]
    run(engine, [ask([token for each in messages for token in each])])
    for kept in (10, 7, 4, 1):
        before = [token for each in messages[:kept] for token in each]
        [(_, _, cached)] = run(engine, [ask(before + message(100, 99))])
        assert is_within_a_block(engine, cached, len(before), margin=130)
        assert cached


def test_no_snapshot_serves_another_salt(engine):
    prompt = message(300, 1)
    assert [run(engine, [ask(prompt, salt=salt)])[0][2] > 0 for salt in (b"a", b"b", b"a")] == [False, False, True]


def test_a_long_answer_does_not_push_other_snapshots_out(model_of):
    engine = engine_of(model_of("lfm2"), state_slots=6)
    kept = message(200, 1)
    run(engine, [ask(kept, 1)])
    run(engine, [ask(message(50, 2), 600)])
    assert run(engine, [ask(kept, 1)])[0][2]


def test_two_slots_serve_a_crowd_one_at_a_time(model_of):
    model = model_of("lfm2")
    requests = [ask(message(100, 1) + message(40, seed), top_logprobs=1) for seed in range(4)]
    found = run(engine_of(model, state_slots=2), requests)
    assert [each[:2] for each in found] == [each[:2] for each in run(engine_of(model), requests)]


def test_a_hybrid_drafts_for_a_hybrid(model_of):
    """The draft model is the same one in int4, so that some of its guesses are wrong."""
    clock = Clock()
    model = model_of("qwen3_5_moe_text")
    requests = [ask(message(length, length), 120, top_logprobs=1) for length in (40, 90)]
    expected = [each[:2] for each in run(engine_of(model), requests)]
    drafter = DraftModel(clock.timing(model_of("qwen3_5_moe_text", "int4"), scale=0.01), model, clock)
    engine = Engine(clock.timing(model), tiny.backend(), Limits(), clock, Speculator(drafter))
    engine.warm_up()
    assert [each[:2] for each in run(engine, requests)] == expected
    totals = engine.scheduler.totals
    assert 60 < totals.accepted < totals.drafted
    assert len(drafter._free_slots) == 64


def test_a_crowd_leaves_room_for_snapshots(model_of):
    engine = engine_of(model_of("lfm2"), state_slots=8)
    kept = message(200, 1)
    run(engine, [ask(kept, 1)])
    run(engine, [ask(message(20, seed), 30) for seed in range(2, 12)])
    assert run(engine, [ask(kept, 1)])[0][2]


def test_equal_prompts_that_end_at_a_blocks_edge_are_read_once(engine):
    results = run(engine, [ask(message(96, 1)) for _ in range(3)])
    assert all(is_within_a_block(engine, cached, 96) for _, _, cached in results[1:])
