"""Capturing a function's launches once, to replay them with no Python in between."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import torch

from bentobelt import machine

Result = TypeVar("Result")

POOLED_STREAMS = 32  # of each device, which torch hands out in turn

_streams_in_use: set[Any] = set()


class Record(Protocol):
    def __call__(self, function: Callable[[], Result], /) -> Callable[[], Result]:
        """What replays its launches, and returns the same tensors each time."""


class Recorder:
    """Captures CUDA graphs, which share one pool of memory because only one runs at a time.

    A graph keeps the addresses and the Python numbers that it saw. New inputs must be copied into the same tensors.

    Destroying a graph frees the cuBLAS workspace of its stream, which that stream's other graphs still use
    (pytorch issue 193402). So a recorder has a stream of its own, and its graphs are destroyed together.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _take_stream()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, _release, self._graphs, self._stream).atexit = False

    def __call__(self, function: Callable[[], Result], /) -> Callable[[], Result]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # Triton compiles, and cuBLAS allocates for this stream, neither of which can be captured
        index = len(self._graphs)
        self._graphs.append(torch.cuda.CUDAGraph())
        with _undisturbed(), torch.cuda.graph(self._graphs[index], self._pool, self._stream, "thread_local"):
            out = function()

        def replay() -> Result:
            self._graphs[index].replay()
            return out

        return replay


def _take_stream() -> torch.cuda.Stream:
    with machine.gpu_lock:
        for _ in range(POOLED_STREAMS):
            stream = torch.cuda.Stream()
            if stream not in _streams_in_use:
                _streams_in_use.add(stream)
                return stream
    raise RuntimeError(f"all {POOLED_STREAMS} of torch's streams have the graphs of another model")


def _release(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream) -> None:
    with machine.gpu_lock:
        graphs.clear()
        _streams_in_use.remove(stream)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A collection may destroy another graph, which spoils a capture (pytorch issue 161037)."""
    with machine.gpu_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()
