"""An engine on a pretend device, so that the host's part of a GPU's step can be measured without one."""

import threading
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer, models

from adaptive_batching.tokens.limits import Limits
from bentobelt.engine.loop import Engine
from bentobelt.generation.builder import BuiltEngine
from bentobelt.kernels import transfers
from bentobelt.kernels.batch import PackedStep, Span
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.loader import LoadedModel

CONTEXT = 512
_own = threading.local()  # the device of each replica's thread


class PretendDevice:
    """A step keeps it busy for a fixed time, which the host can spend otherwise. It is a decoder and a sampler."""

    block_size = 16
    windows = (0,)
    shares_blocks = True

    def __init__(self, step_seconds: float) -> None:
        self.busy_until = 0.0
        self._step_seconds = step_seconds

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        packed = PackedStep.pack(spans, CacheLayout((), self.windows, 0), self.block_size, run_length=64)
        self.busy_until = max(self.busy_until, time.monotonic()) + self._step_seconds
        return torch.empty(len(packed.logit_rows), 1)

    def forget(self, sequence: int) -> None:
        """It holds nothing."""

    def sample(self, logits: torch.Tensor, draws: Any, masks: Any) -> torch.Tensor:
        return torch.ones(len(logits), dtype=torch.int64)


class PretendFence:
    def __init__(self, *_: Any) -> None:
        self._time = _own.device.busy_until

    def wait(self) -> None:
        time.sleep(max(0, self._time - time.monotonic()))

    def seconds_since(self, earlier: "PretendFence") -> float:
        return float(self._time - earlier._time)


def build(step_seconds: float, sequences: int, overlap: bool) -> BuiltEngine:
    """On the thread that will step it."""
    transfers.Fence = PretendFence
    device = _own.device = PretendDevice(step_seconds)
    capacity = Capacity(cache_tokens=CONTEXT * sequences, context=CONTEXT, step_tokens=8192, sequences=sequences)
    model = LoadedModel(device, device, capacity, 2, [], "tuned", feed=(lambda _: None) if overlap else None)
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    engine = Engine(model, tokenizer, Limits(max_running=sequences, step_tokens=8192))
    return BuiltEngine(engine, mock.Mock(), model.facts)
