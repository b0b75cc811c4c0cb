"""Sizing a GPU's cache by a trial, with PyTorch's kernels on the CPU and pretend figures for the card's memory."""

import pytest
import torch

from bentobelt.errors import StartupError
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.kernels.pytorch.sampling import TorchSampler
from bentobelt.models import devices, sizing, trial
from bentobelt.models.building import Job
from bentobelt.models.interface import Unsupported
from bentobelt.models.loading import load
from bentobelt.models.options import LoadOptions
from tests import tiny as models
from tests.models.checks import assert_matches

PLANNED = Capacity(cache_tokens=320, context=128, step_tokens=300, sequences=8)
TOKEN_BYTES = 1000


@pytest.fixture
def card(monkeypatch):
    """It has a megabyte free, and a step takes 500 bytes for each token and each row of logits."""
    model = models.build("llama")
    kernels = TorchKernels(torch.float32, PLANNED, torch.device("cpu"))
    decoder = models.tuned(model, kernels, PLANNED.context)
    monkeypatch.setattr(sizing, "free_bytes", lambda _: 10**6)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 500 * sum(kernels.shape[:2]))

    def tried(**options):
        kernels.give_up_cache()
        on_gpu = LoadOptions(torch.device("cuda"), step_tokens=300, sequences=8, **options)
        return trial.tried_capacity(decoder, kernels, TorchSampler(), TOKEN_BYTES, on_gpu)

    return model, decoder, tried


def test_the_cache_gets_what_the_largest_step_leaves(card):
    model, decoder, tried = card
    assert tried().cache_tokens == 384  # 300 tokens and 264 logits, twice, leave 436 kB, of which it takes 90%
    assert tried(cache_tokens=416).cache_tokens == 416
    assert_matches(decoder, model)


def test_a_cache_or_a_step_that_does_not_fit_is_refused_with_the_setting_to_change(card):
    _, decoder, tried = card
    with pytest.raises(Unsupported, match="kv_cache_tokens can be 436 at most"):
        tried(cache_tokens=448)

    def run_out(_):
        raise torch.OutOfMemoryError

    decoder.forward = run_out
    with pytest.raises(Unsupported, match="lower step_tokens"):
        tried()


def test_a_model_on_pytorchs_kernels_is_loaded_by_a_trial_and_overlaps_its_steps(card, tiny, monkeypatch):
    def tuned_kernels(description, dtype, capacity, device, threads):
        return TorchKernels(dtype, capacity, device)

    monkeypatch.setattr(devices, "tuned_kernels", tuned_kernels)
    monkeypatch.setattr(Job, "_fingerprint", lambda *_: None)  # only the CPU's own kernels cache their weights
    monkeypatch.setattr(devices, "sampler", lambda *_: TorchSampler())
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 400_000)
    model = load(str(tiny), LoadOptions(dtype="float32", cache_tokens=256))
    assert model.feed is not None
    assert_matches(model.decoder, card[0])
    with pytest.raises(StartupError, match="kv_cache_tokens can be"):
        load(str(tiny), LoadOptions(dtype="float32", cache_tokens=1024))
