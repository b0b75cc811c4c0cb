"""A service whose model notices being entered twice, and can be made to misbehave."""

import asyncio
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image
import pydantic
import torch

import bentobelt


class Point(pydantic.BaseModel):
    x: int


class Probe(bentobelt.Runnable):
    def __init__(self) -> None:
        while Path(os.environ.get("LOADING_WHILE", "/nothing")).exists():
            time.sleep(0.01)
        self.lock = threading.Lock()
        self.counts = Counter(reentries=0)
        self.turns = []

    @contextmanager
    def inside(self, seconds=0.001):
        alone = self.lock.acquire(blocking=False)
        if not alone:
            self.counts["reentries"] += 1
        time.sleep(seconds)  # stands for work that releases the GIL
        yield
        if alone:
            self.lock.release()

    @bentobelt.method(concurrency=4)
    def stream(self, name: str, count: int = 10**9, fail_at: int = -1) -> Iterator[str]:
        self.counts["open"] += 1
        self.counts["most open"] = max(self.counts["most open"], self.counts["open"])
        try:
            for index in range(count):
                if index == fail_at:
                    raise KeyError("a secret")
                with self.inside():
                    self.turns = [*self.turns[-7:], name]
                yield f"{name}\n{index} "
        finally:
            self.counts["open"] -= 1

    @bentobelt.method
    async def points(self, wrong: bool = False) -> AsyncIterator[Point]:
        yield Point(x=1)
        if wrong:
            yield object()

    @bentobelt.method(concurrency=2)
    def work(self, seconds: float = 0.002, context="unused") -> int:
        with self.inside(seconds):
            return os.getpid()

    @bentobelt.method(concurrency=2)
    async def wait(self) -> None:
        self.counts["waiting"] += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.counts["waiting"] -= 1

    @bentobelt.method(batch=bentobelt.Batching(max_size=8))
    def lengths(self, texts: list[str]) -> list[int]:
        if "bad" in texts:
            raise bentobelt.InvalidRequest("that text is bad")
        with self.inside():
            return [len(text) for text in texts if text != "dropped"]

    @bentobelt.method(batch=bentobelt.Batching())
    def negate(self, rows: np.ndarray) -> np.ndarray:
        return -rows

    @bentobelt.method
    def report(self) -> dict:
        return {"open": 0, "waiting": 0, **self.counts, "turns": self.turns, "pid": os.getpid()}

    @bentobelt.method
    def exit(self) -> None:
        sys.exit()

    @bentobelt.method
    async def die(self) -> None:
        asyncio.get_running_loop().stop()

    @bentobelt.method
    def halves(self, dtype: str) -> dict[str, list[torch.Tensor]]:
        return {"halves": [torch.tensor([1.0, 3.0], requires_grad=True).div(2).to(getattr(torch, dtype))]}

    @bentobelt.method
    def total(self, numbers: torch.Tensor) -> float:
        return float(numbers.sum())

    @bentobelt.method
    def measure(self, image: PIL.Image.Image) -> list[int]:
        return list(image.convert("L").size)

    @bentobelt.method
    def measure_bare(self, image: PIL.Image.Image, /) -> list[int]:
        return self.measure(image)

    @bentobelt.method
    def flood(self) -> Iterator[str]:
        while True:
            yield "x" * 2**16


probe = bentobelt.Runner(Probe)


async def spell(texts: list[str]) -> AsyncIterator[str]:
    for (length,) in await bentobelt.fan_out(lambda text: probe.lengths.async_run([text]), texts):
        async for item in probe.stream.async_stream(str(length), 1):
            yield item


Service = bentobelt.service(probe, spell)
