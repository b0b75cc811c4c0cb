"""Sizing a GPU's cache by its largest step, with the reference backend on the CPU and a pretend card."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.messages import Request
from bentobelt.errors import StartupError, Unsupported
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.loading import backends, profiling, sizing
from bentobelt.loading.building import Built, Job
from bentobelt.loading.loader import load
from bentobelt.loading.options import CPU, LoadOptions
from tests import tiny as models
from tests.loading.checks import assert_matches

PLANNED = Capacity(cache_tokens=320, context=128, step_tokens=300, sequences=8)
WEIGHT_BYTES = 7_000_000


class Card(ReferenceBackend):
    """It has a megabyte free. A step takes 500 bytes for each token and each row of logits."""

    def __init__(self, monkeypatch):
        super().__init__(torch.float32, CPU)
        self.steps = []  # their spans, and the size of the cache at the time
        self.peak = 2 * WEIGHT_BYTES  # from loading
        monkeypatch.setattr(sizing, "free_bytes", lambda _: 10**6)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: setattr(self, "peak", WEIGHT_BYTES))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: WEIGHT_BYTES)
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: self.peak)

    def begin(self, spans, into=None):
        self.steps.append((spans, self.capacity.cache_tokens))
        self.peak = max(self.peak, WEIGHT_BYTES + 500 * sum(len(span.tokens) + span.logit_count for span in spans))
        return super().begin(spans, into)

    def profile(self, **options):
        built = Built(partial(models.tuned, models.build("llama"), self), sizing.CacheSize(token_bytes=1000), self)
        on_gpu = LoadOptions(torch.device("cuda"), step_tokens=300, sequences=8, **options)
        return profiling.profiled_capacity(built, PLANNED, TorchSampler(), on_gpu)


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


def test_the_cache_gets_what_the_largest_step_leaves(card):
    assert card.profile().cache_tokens == 384  # 300 tokens and 264 logits, twice, leave 436 kB, of which it takes 90%
    [(spans, cache_tokens)] = card.steps
    assert cache_tokens == 0
    assert [(span.start, len(span.tokens), span.logit_count) for span in spans] == [
        (0, 128, 128),
        (0, 128, 128),
        (84, 44, 8),
    ]
    assert card.profile(cache_tokens=416).cache_tokens == 416


def test_a_cache_or_a_step_that_does_not_fit_is_refused_with_the_setting_to_change(card):
    with pytest.raises(Unsupported, match="kv_cache_tokens can be 436 at most"):
        card.profile(cache_tokens=448)

    def run_out(*_):
        raise torch.OutOfMemoryError

    card.begin = run_out
    with pytest.raises(Unsupported, match="lower step_tokens"):
        card.profile()


def test_a_model_on_the_reference_backend_is_profiled_and_overlaps_its_steps(card, tiny, monkeypatch):
    monkeypatch.setattr(backends, "checked_backend", lambda *_: card)
    monkeypatch.setattr(
        Job, "_packed_matrices", lambda *_: nullcontext({})
    )  # only the CPU's own backend caches its weights
    monkeypatch.setattr(backends, "sampler", lambda *_: TorchSampler())
    options = partial(LoadOptions, dtype="float32", step_tokens=128)
    model = load(str(tiny), options(cache_tokens=256))
    assert model.feed is not None
    assert_matches(model.decoder, models.build("llama"))
    with pytest.raises(StartupError, match="kv_cache_tokens can be"):
        load(str(tiny), options(cache_tokens=2048))


def test_echo_with_logprobs_takes_no_more_logits_in_a_step_than_the_profiled_one(card, tiny):
    card.profile()
    [(spans, _)] = card.steps
    engine = models.engine(tiny, step_tokens=1024, max_running=8)
    rows = []
    forward = engine._model.decoder.forward
    engine._model.decoder.forward = lambda spans: rows.append(sum(span.logit_count for span in spans)) or forward(spans)
    for text in models.texts(200, 200, 200):
        engine.add(Request(text, 1, SamplingParams(), top_logprobs=1, wants_prompt_logprobs=True))
    while engine.seconds_until_work() < math.inf:
        engine.step()
    assert sum(rows) >= 600
    assert max(rows) <= sum(span.logit_count for span in spans)
