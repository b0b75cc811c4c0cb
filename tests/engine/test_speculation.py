"""No draft changes an answer, and good ones save steps."""

import itertools
import math
import random
from collections import defaultdict
from dataclasses import replace

import pytest

from adaptive_batching.tokens.limits import Limits
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.engine.speculation.draft_model import DraftModel
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.engine.speculation.suffixes import SuffixDrafter
from bentobelt.generation.defaults import Defaults
from bentobelt.generation.prompter import Prompter
from bentobelt.loading.loader import LoadOptions, load
from bentobelt.loading.tokenizer import load_tokenizer
from tests import tiny as models
from tests.engine.crowd import TEMPLATE, crowd
from tests.engine.late import LateDevice

GREEDY = SamplingParams(temperature=0)
OPTIONS = LoadOptions(dtype="float32", cache_tokens=4096)


class Clock:
    """A model's step takes a second, and a hundredth more for each token."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def timing(self, model, scale=1.0):
        class Timed:
            def __getattr__(_, name):
                return getattr(model.decoder, name)

            def forward(_, spans):
                self.now += scale * (1 + sum(len(span.tokens) for span in spans) / 100)
                return model.decoder.forward(spans)

        return replace(model, decoder=Timed())


class Gambler:
    """Drafts the known answers for as long as its dice say, with wrong tokens here and there."""

    def __init__(self, chance, answers):
        self._chance = chance
        self._answers = answers

    def add_drafts(self, plan, scheduler, states):
        drafts = {}
        room = scheduler.step_tokens - plan.work.tokens
        for chunk in plan.chunks:
            state = states[chunk.sequence_id]
            generated = state.sequence.generated
            if chunk.samples and generated:
                count = min(self._chance.randrange(20), room, state.request.max_tokens - generated - 1)
                known = [*self._answers[state.request][generated:], *[5] * count][:count]
                draft = [token if self._chance.random() < 0.9 else self._chance.randrange(300) for token in known]
                draft = state.checkable(draft)
                drafts[chunk.sequence_id] = draft[: scheduler.cache.borrow(state.sequence, len(draft))]
                room -= len(draft)
        return scheduler.with_drafts(plan, drafts)

    def learn(self, *_):
        pass

    remember = forget = learn


@pytest.fixture(scope="module")
def model(tiny):
    return load(str(tiny), OPTIONS)


@pytest.fixture(scope="module")
def prompter(tiny, model):
    tokenizer = load_tokenizer(Checkpoint(str(tiny)), trust_remote_code=False)
    reasoning = tokenizer.with_templates({"default": TEMPLATE})
    return Prompter(reasoning, Defaults(), model.facts, shields=True)


def engine_for(model, speculator=None, clock=None, cache_tokens=4096, **limits):
    clock = clock or Clock()
    sized = replace(model, capacity=replace(model.capacity, cache_tokens=cache_tokens))
    engine = Engine(clock.timing(sized), models.backend(), Limits(**limits), clock, speculator)
    engine.warm_up()
    return engine


def outputs_of(engine, requests):
    outputs = defaultdict(list)
    for each in requests:
        engine.add(each)
    while engine.seconds_until_work() < math.inf:
        for output in engine.step().outputs:
            outputs[output.request].append(output.checked())
    assert engine.scheduler.cache.pool.free == engine.scheduler.cache.pool.count
    return [outputs[each] for each in requests]


def joined(outputs, name):
    return list(itertools.chain.from_iterable(getattr(output, name) for output in outputs))


def answers(engine, requests):
    return [
        [*(joined(outputs, name) for name in ("tokens", "events", "logprobs", "offsets")), outputs[-1].finish]
        for outputs in outputs_of(engine, requests)
    ]


def tokens_and_steps(engine, asked):
    (outputs,) = outputs_of(engine, [asked])
    return joined(outputs, "tokens"), len(outputs)


@pytest.mark.parametrize("seed", range(4))
def test_answers_are_bit_equal_whatever_is_drafted(model, prompter, seed):
    expected = answers(engine_for(model), crowd(prompter, seed))
    requests = crowd(prompter, seed)
    gambler = Gambler(
        random.Random(seed), {each: tokens for each, (tokens, *_) in zip(requests, expected, strict=True)}
    )
    engine = engine_for(model, cache_tokens=384, step_tokens=96)
    engine._speculator = gambler
    assert answers(engine, requests) == expected
    totals = engine.scheduler.totals
    assert 0 < totals.accepted < totals.drafted


def test_no_rejected_token_reaches_the_prefix_cache_even_across_preemptions(model):
    asked = [
        Request(text, 250, SamplingParams(seed="1"), open_ended=True, stop=["unsaid"])
        for text in models.texts(9, 10, 11)
    ]
    plain = engine_for(model)
    expected = [tokens for tokens, *_ in answers(plain, asked)]
    engine = engine_for(model, cache_tokens=448)
    engine._speculator = Gambler(random.Random(0), dict(zip(asked, expected, strict=True)))
    finished = []
    engine._speculator.remember = lambda state: finished.append(state.request)
    assert [tokens for tokens, *_ in answers(engine, asked)] == expected
    assert engine.scheduler.totals.preemptions

    engine._speculator = None
    last = asked.index(finished[-1])  # none of its blocks has been taken since
    whole = [*asked[last].prompt, *expected[last]]
    again = Request(whole, 4, GREEDY, top_logprobs=1)
    (outputs,) = outputs_of(engine, [again])
    assert outputs[0].cached_tokens > len(whole) - 2 * model.decoder.block_size
    assert joined(outputs, "logprobs") == answers(engine_for(model), [again])[0][2]


def test_an_output_that_repeats_its_prompt_takes_few_steps(model):
    sampled = SamplingParams(seed="1", logit_bias={7: 100})
    tokens, steps = tokens_and_steps(engine_for(model, Speculator()), Request([7] * 20, 100, sampled))
    assert tokens == [7] * 100
    assert steps < 15


def test_earlier_outputs_serve_only_the_same_salt(model):
    engine = engine_for(model, Speculator())
    asked = Request(models.texts(20)[0], 80, SamplingParams(seed="1"))
    results = [tokens_and_steps(engine, replace(asked, salt=salt)) for salt in (b"a", b"b", b"a")]
    (first, other, same) = [steps for _, steps in results]
    assert same < 20 < 70 < min(first, other)
    assert results[0][0] == results[2][0]


def test_a_prediction_saves_steps_and_its_tokens_are_counted(model):
    asked = Request(models.texts(20)[0], 80, SamplingParams(seed="1"))
    expected, _ = tokens_and_steps(engine_for(model), asked)
    edited = [*expected[:30], 3, 4, 5, *expected[32:]]
    (outputs,) = outputs_of(engine_for(model, Speculator()), [replace(asked, prediction=edited)])
    assert joined(outputs, "tokens") == expected
    assert len(outputs) < 20
    assert 60 < sum(output.accepted_predictions for output in outputs) <= 80 - len(outputs)
    assert sum(output.rejected_predictions for output in outputs) > 0


@pytest.mark.parametrize(("kind", "scale", "pays"), [("same", 0.05, True), ("same", 2, False), ("other", 0.05, False)])
def test_a_draft_model_is_used_only_while_it_pays(tiny, tmp_path, model, monkeypatch, kind, scale, pays):
    folder = tiny if kind == "same" else models.save(models.build("llama", num_hidden_layers=1), tmp_path)
    clock = Clock()
    small = DraftModel(clock.timing(load(str(folder), OPTIONS), scale), model, clock)
    asked = Request(models.texts(40)[0], 120, GREEDY)
    plain = engine_for(model)
    started = plain._clock()
    expected, _ = tokens_and_steps(plain, asked)
    plain_seconds = plain._clock() - started

    monkeypatch.setattr(SuffixDrafter, "drafts", lambda *_: [])  # a random model loops, which they would catch
    engine = engine_for(model, Speculator(small), clock)
    started = clock()
    tokens, _ = tokens_and_steps(engine, asked)
    assert tokens == expected
    assert (clock() - started) / plain_seconds < (0.4 if pays else 1.05)


def test_a_step_that_fails_for_its_drafts_is_made_again_without_them(model):
    class Allergic:
        def __getattr__(self, name):
            return getattr(model.decoder, name)

        def forward(self, spans):
            if any(span.logit_count > 1 for span in spans):
                raise RuntimeError("no drafts")
            return model.decoder.forward(spans)

    engine = engine_for(replace(model, decoder=Allergic()), Speculator())
    assert tokens_and_steps(engine, Request([7] * 20, 9, SamplingParams(logit_bias={7: 100})))[0] == [7] * 9


def test_grammars_and_budgets_give_the_same_answers_when_steps_overlap(prompter, monkeypatch):
    device = LateDevice(monkeypatch)
    serial, overlapped = (
        [joined(outputs, "events") for outputs in outputs_of(engine_for(each), crowd(prompter, seed=0))]
        for each in (device.serial, device.model)
    )
    assert overlapped == serial
