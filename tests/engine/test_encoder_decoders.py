"""Encoder-decoders under all that the engine does to a sequence, and beam search against transformers'."""

import functools
import math
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from adaptive_batching.tokens.limits import Limits
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.engine.loop import Engine
from bentobelt.errors import InvalidRequest
from bentobelt.generation.defaults import TextToTextDefaults, read_defaults
from bentobelt.generation.options import TextOptions
from bentobelt.generation.text_to_text import TextToTextPrompter
from bentobelt.loading.loader import Loader, LoadOptions
from tests import encoder_decoders, tiny
from tests.engine.test_hybrids import Failing, collected, run


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    @functools.cache
    def served(kind, dtype="float32"):
        folder = tmp_path_factory.mktemp(kind[:2])
        reference = encoder_decoders.save(kind, folder)
        loader = Loader(Checkpoint(str(folder)), LoadOptions(dtype=dtype, threads=2, cache_tokens=8192))
        model = loader.load()
        stored = read_defaults(Checkpoint(str(folder)), TextToTextDefaults)

        def requests(prompt, defaults=None, **options):
            prompter = TextToTextPrompter(loader.tokenizer, stored.model_copy(update=defaults), model.facts, True)
            return prompter.text_requests(prompt, TextOptions(**options))

        return model, reference, requests

    return served


def engine_of(model, cache_tokens=8192, **limits):
    capacity = replace(model.capacity, cache_tokens=cache_tokens)
    return Engine(replace(model, capacity=capacity), tiny.backend(), Limits(**limits))


def source(length, seed=0):
    return random.Random(seed).choices(range(3, 300), k=length)


SEARCHES = {
    "greedy": {"no_repeat_ngram_size": 2, "min_length": 9, "repetition_penalty": 1.3},
    "plain": {"num_beams": 3},
    "summary": {
        "num_beams": 4,
        "length_penalty": 2.0,
        "early_stopping": True,
        "min_length": 6,
        "no_repeat_ngram_size": 3,
    }
    | {"forced_bos_token_id": 2, "forced_eos_token_id": 0},
    "never": {"num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.5},
    "translation": {"num_beams": 5, "renormalize_logits": True, "length_penalty": 0.6, "suppress_tokens": [7]},
}


@pytest.mark.parametrize("kind", ["t5", "bart", "marian"])
@pytest.mark.parametrize("search", SEARCHES)
def test_a_checkpoints_beams_and_rules_give_transformers_tokens(served, kind, search):
    """Two of the tokens that it likes are made a bad word and an end token, so that those rules matter."""
    model, reference, requests = served(kind)
    for seed in range(3):
        prompt = source(10 + 20 * seed, seed)
        liked = reference.generate(torch.tensor([prompt]), max_new_tokens=8, no_repeat_ngram_size=1)[0].tolist()
        settings = SEARCHES[search] | {"bad_words_ids": [liked[1:3]], "eos_token_id": [0, liked[-2]]}
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=40, **settings)[0, 1:].tolist()
        [(tokens, _, _)] = run(engine_of(model), requests(prompt, settings, max_tokens=40))
        assert tokens == expected


@pytest.mark.parametrize("seed", range(6))
def test_answers_are_bit_equal_to_the_same_requests_alone(served, seed):
    """Over random arrivals, cuts of the encoder's pass, shared sources, beams, preemptions and failed steps."""
    chance = random.Random(seed)
    model, _, ask = served(["t5", "bart"][seed % 2], "float32" if seed < 4 else "int8")
    sources = [source(length, length) for length in (3, 32, 70, 250, 420)]
    requests = []
    for index in range(14):
        way = chance.choice([{"num_beams": 3}, {"temperature": 1, "seed": index}])
        tier = "flex" if index == 5 else "auto"
        requests += ask(chance.choice(sources), max_tokens=chance.randint(1, 60), logprobs=2, service_tier=tier, **way)
    expected = {request: run(engine_of(model), [request])[0][:2] for request in requests}

    failing = Failing(model.decoder, chance)
    engine = engine_of(model, chance.choice([544, 640]), max_running=7, step_tokens=chance.randint(24, 200))
    engine._executor._model = replace(model, decoder=failing)
    outputs = defaultdict(list)
    arriving = list(requests)
    while arriving or engine.seconds_until_work() < math.inf:
        while arriving and chance.random() < 0.4:
            engine.add(arriving.pop())
        for request in chance.sample(requests, chance.random() < 0.3):
            engine.pause(request)
            engine.resume(request)
        for output in engine.step().outputs:
            outputs[output.request].append(output.checked())

    assert {request: collected(outputs[request])[:2] for request in requests} == expected
    assert failing.failures
    assert engine.scheduler.cache.pool.free == engine.scheduler.cache.pool.count


def test_choices_that_arrive_together_encode_their_source_once_and_a_similar_one_shares_nothing(served):
    model, _, ask = served("t5")
    engine = engine_of(model, step_tokens=100)
    results = run(engine, ask(source(300), n=3, temperature=1, max_tokens=2))
    assert [cached for _, _, cached in results] == [0, 300, 300]
    assert run(engine, ask([*source(299), 4], max_tokens=2))[0][2] == 0


def test_a_source_that_was_cancelled_half_read_is_not_taken_for_cached(served):
    model, _, ask = served("bart")
    [expected] = run(engine_of(model), ask(source(300, 9), max_tokens=5, logprobs=1))
    run(engine_of(model), ask(source(300, 8), max_tokens=1))  # which overwrites the same blocks
    engine = engine_of(model, step_tokens=100)
    [cancelled] = ask(source(300, 9), max_tokens=5)
    engine.add(cancelled)
    engine.step()
    engine.step()
    engine.cancel(cancelled)
    assert run(engine, ask(source(300, 9), max_tokens=5, logprobs=1)) == [expected]


def test_a_cancelled_search_frees_all_its_beams(served):
    model, _, ask = served("t5")
    engine = engine_of(model)
    [request] = ask(source(20), num_beams=4, max_tokens=50, ignore_eos=True)
    engine.add(request)
    for _ in range(5):
        engine.step()
    assert len(engine.scheduler.running) == 4
    engine.cancel(request)
    assert engine.seconds_until_work() == math.inf
    assert engine.scheduler.cache.pool.free == engine.scheduler.cache.pool.count


def test_an_encoders_pass_is_cut_to_the_time_that_other_streams_can_spare(served):
    model, _, ask = served("t5")
    engine = engine_of(model)
    engine.warm_up()
    engine.add(*ask(source(400), max_tokens=1))
    engine.step(max_seconds=0)
    assert 0 < engine.scheduler.totals.computed < 100


@pytest.mark.parametrize(
    ("length", "options", "cause"),
    [
        (601, {}, "601 tokens, over the model's limit of 600"),
        (5, {"max_tokens": 600}, "over the 599 tokens"),
        (5, {"num_beams": 2, "temperature": 1}, "num_beams cannot go with"),
        (5, {"num_beams": 2, "n": 2}, "beam search gives one answer"),
        (5, {"echo": True, "logprobs": 0}, "echo cannot go with logprobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, length, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        served("bart")[2](source(length), **options)
