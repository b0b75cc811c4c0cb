"""Whether the replicas on several GPUs would wait for the interpreter's lock, measured with pretend devices."""

import argparse
import gc
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer, models

from adaptive_batching.tokens.limits import Limits
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.kernels import transfers
from bentobelt.kernels.batch import PackedStep, Span
from bentobelt.kernels.interface import Capacity
from bentobelt.models.loading import LoadedModel

STEPS = 100
_own = threading.local()  # the device of each replica's thread


class PretendDevice:
    """A step keeps it busy for a fixed time, which the host can spend otherwise. It is a decoder and a sampler."""

    block_size = 16
    shares_blocks = True

    def __init__(self, step_seconds: float) -> None:
        self.busy_until = 0.0
        self._step_seconds = step_seconds

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        packed = PackedStep.pack(spans, self.block_size, run_length=64)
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


def busy_share(step_seconds: float, sequences: int, overlap: bool) -> float:
    """Of one replica's device."""
    device = _own.device = PretendDevice(step_seconds)
    capacity = Capacity(cache_tokens=256 * sequences, context=256, step_tokens=8192, sequences=sequences)
    model = LoadedModel(device, device, capacity, 2, [], "tuned", feed=(lambda _: None) if overlap else None)
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    engine = Engine(model, tokenizer, Limits(max_running=sequences, step_tokens=8192))
    for _ in range(sequences):
        engine.add(Request([0] * 8, STEPS + 2, SamplingParams()))
    engine.step()
    engine.step()
    started = time.monotonic()
    while engine.seconds_until_work() < math.inf:
        engine.step()
    return (STEPS + overlap) * step_seconds / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=15)
    step_seconds = parser.parse_args().step_ms / 1000
    gc.freeze()  # as a server does once it has started
    with mock.patch.object(transfers, "Fence", PretendFence):
        for sequences in (64, 256):
            for replicas, overlap in [(1, False), (1, True), (2, True), (4, True), (8, True)]:
                with ThreadPoolExecutor(replicas) as pool:
                    runs = [pool.submit(busy_share, step_seconds, sequences, overlap) for _ in range(replicas)]
                share = sum(run.result() for run in runs) / replicas
                how = "" if overlap else ", steps not overlapped"
                print(f"{replicas} replicas of {sequences} sequences{how}: each device is busy {share:.0%} of the time")


if __name__ == "__main__":
    main()
