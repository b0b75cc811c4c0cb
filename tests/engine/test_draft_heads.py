"""A model's own draft head (MTP) changes no answer, and saves steps."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from adaptive_batching.tokens.limits import Limits
from bentobelt import LLM
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.engine.speculation.draft_head import DraftHead
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.engine.speculation.suffixes import SuffixDrafter
from bentobelt.loading.loader import LoadOptions, load
from tests import tiny
from tests.draft_heads import WithHead, shifted
from tests.engine.test_hybrids import run
from tests.engine.test_speculation import GREEDY, Clock

OPTIONS = LoadOptions(dtype="float32", threads=2, cache_tokens=4096, state_slots=64, draft_head=True)
SYMBOLS = 8


def engine_of(model, has_drafts=True):
    """A draft token costs a tenth of a step."""
    clock = Clock()

    class Timed:
        def __getattr__(self, name):
            return getattr(model.decoder, name)

        def forward(self, spans):
            clock.now += 1 + sum(len(span.tokens) for span in spans) / 100
            return model.decoder.forward(spans)

        def draft(self, spans):
            clock.now += 0.1 + len(spans) / 1000
            return model.decoder.draft(spans)

    timed = replace(model, decoder=Timed())
    speculator = Speculator(DraftHead(timed, clock)) if has_drafts else None
    engine = Engine(timed, tiny.backend(), Limits(step_tokens=96, max_running=3), clock, speculator)
    engine.warm_up()
    return engine, clock


def sums(count, length):
    """Each symbol is the sum of the two before it. So a head that saw only its token would be right by chance."""
    texts = torch.randint(SYMBOLS, (count, length))
    for index in range(2, length):
        texts[:, index] = (texts[:, index - 1] + texts[:, index - 2]) % SYMBOLS
    return texts + 10


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    whole = WithHead("qwen3_5_text").requires_grad_(True)
    optimizer = torch.optim.Adam(whole.parameters(), lr=0.01)
    for _ in range(120):
        texts = sums(16, 12)
        hidden = whole.hidden(texts)
        both = torch.cat([hidden, whole.drafted(texts, shifted(hidden))])[:, 1:-1]
        optimizer.zero_grad()
        cross_entropy(whole.model.lm_head(both).flatten(0, 1), texts[:, 2:].repeat(2, 1).flatten()).backward()
        optimizer.step()
    return whole.save(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def no_lookups(monkeypatch):
    monkeypatch.setattr(SuffixDrafter, "drafts", lambda *_: [])


def answer_and_seconds(model, requests, has_drafts):
    engine, clock = engine_of(model, has_drafts)
    started = clock()
    return [run(engine, [request])[0][:2] for request in requests], clock() - started


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_trained_head_saves_steps_and_changes_no_bit(trained, no_lookups, dtype):
    requests = [Request([10 + first, 11 + first], 10, GREEDY, top_logprobs=2) for first in range(SYMBOLS - 1)]
    options = replace(OPTIONS, dtype=dtype)
    plain = load(str(trained), replace(options, draft_head=False))
    expected, plain_seconds = answer_and_seconds(plain, requests, has_drafts=False)
    answers, seconds = answer_and_seconds(load(str(trained), options), requests, has_drafts=True)
    assert answers == expected
    assert seconds < 0.7 * plain_seconds


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "glm4_moe_lite"])
def test_a_head_that_is_always_wrong_is_soon_left_alone_and_changes_no_answer(kind, tmp_path, no_lookups):
    folder = str(WithHead(kind).save(tmp_path))
    shared, *own = tiny.texts(70, 5, 40, 9, 1)
    requests = [Request(shared + each, 60, SamplingParams(seed=1), top_logprobs=1) for each in own]
    expected, plain_seconds = answer_and_seconds(load(folder, replace(OPTIONS, draft_head=False)), requests, False)
    model = load(folder, OPTIONS)
    answers, seconds = answer_and_seconds(model, requests, has_drafts=True)
    assert answers == expected
    assert seconds < 1.03 * plain_seconds
    assert [each[:2] for each in run(engine_of(model)[0], requests)] == expected


@pytest.mark.parametrize(
    ("settings", "is_used"), [({}, True), ({"speculation": "off"}, False), ({"draft_model": True}, False)]
)
def test_it_is_used_by_default(trained, caplog, settings, is_used):
    caplog.set_level(logging.INFO, "bentobelt")
    settings = {name: str(trained) if value is True else value for name, value in settings.items()}
    with LLM(str(trained), kv_cache_tokens=1024, **settings) as llm:
        llm.generate(["the name"], max_tokens=4)
    assert ("its own draft head" in caplog.text) == is_used


@pytest.mark.parametrize(
    "change", [lambda _: {}, lambda weights: weights | {"mtp.layers.0.mlp.up_proj.weight": torch.ones(3, 3)}]
)
def test_a_model_runs_without_a_head_whose_weights_are_missing_or_wrong(change, tmp_path, caplog):
    caplog.set_level(logging.INFO, "bentobelt")
    whole = WithHead("qwen3_5_text")
    decoder = load(str(whole.save(tmp_path, change)), replace(OPTIONS, dtype="int8")).decoder
    assert "no draft head that can be used: its files" in caplog.text
    (text,) = tiny.texts(9)
    torch.testing.assert_close(
        *tiny.chunked_logits(decoder, [text], 9), tiny.reference(whole.model, text), atol=0.5, rtol=0
    )
