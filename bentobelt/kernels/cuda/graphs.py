"""Capturing a function's launches once, to replay them with no Python in between."""

from collections.abc import Callable

import torch

Replay = Callable[[], torch.Tensor]


class Recorder:
    """Captures CUDA graphs, which share one pool of memory because only one runs at a time.

    A graph keeps the addresses and the Python numbers that it saw. New inputs must be copied into the same tensors.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, function: Replay) -> Replay:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # Triton compiles, and cuBLAS allocates for this stream, neither of which can be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            out = function()

        def replay() -> torch.Tensor:
            graph.replay()
            return out

        return replay
