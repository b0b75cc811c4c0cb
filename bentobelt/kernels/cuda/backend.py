"""The kernel interface on a GPU: the reference, with its slow parts replaced and its decode steps captured."""

import bisect
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from bentobelt.kernels.batch import Span
from bentobelt.kernels.cuda import fused
from bentobelt.kernels.cuda.attention import paged_attention
from bentobelt.kernels.interface import Attention, Capacity, Forward
from bentobelt.kernels.reference import AttentionOptions, Cache, TorchKernels

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
ENDLESS = 2**30

Replay = Callable[[], Tensor]


class Recorder:
    """Captures CUDA graphs, which share one pool of memory because only one runs at a time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, function: Replay) -> Replay:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            function()  # Triton compiles, and cuBLAS allocates for this stream, neither of which can be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            out = function()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay


def _width(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


class TritonKernels(TorchKernels):
    run_length = 64

    def __init__(
        self,
        dtype: torch.dtype,
        capacity: Capacity,
        device: torch.device,
        record: Callable[[Replay], Replay] | None = None,
    ) -> None:
        super().__init__(dtype, capacity, device)
        self._record = record

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out, dim = torch.empty_like(x), x.shape[1]
        if len(x):
            fused.rms_norm[len(x),](x, gain, out, eps, dim, _width(dim), num_warps=4 if dim <= 2048 else 8)
        return out

    def swiglu(self, both: Tensor) -> Tensor:
        out = both.new_empty(len(both), both.shape[1] // 2)
        if len(out):
            fused.swiglu[len(out), triton.cdiv(out.shape[1], 1024)](both, out, out.shape[1], 1024)
        return out

    def rotate_and_store(self, qkv: Tensor, attention: Attention, cache: Cache) -> Tensor:
        heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.dim
        queries = qkv.new_empty(len(qkv), heads, dim)
        optional = attention.rotary, attention.query_gain, attention.key_gain
        fused.rotate_and_store[len(qkv), heads + kv_heads](
            *(qkv, queries, cache.keys, cache.values, self.indices.positions, self.indices.slots),
            *(qkv if each is None else each for each in optional),
            *(attention.eps, heads, kv_heads, dim, _width(dim), optional[0] is not None, optional[1] is not None),
            num_warps=1,
        )
        return queries

    def paged_attention(self, queries: Tensor, cache: Cache, scoring: AttentionOptions) -> Tensor:
        (rows, heads, key_dim), (_, kv_heads, value_dim) = queries.shape, cache.values.shape
        runs, group, out = len(self.indices.runs) // 4, heads // kv_heads, queries.new_empty(rows, heads, value_dim)
        longest = min(self.run_length, rows - runs + 1)
        wide = _width(key_dim) * self.dtype.itemsize > 256  # smaller tiles, to stay within shared memory
        tile, stride = 16 if longest == 1 else 32 if wide else 64, 32 if wide else 64
        paged_attention[runs, kv_heads, triton.cdiv(longest * group, tile)](
            *(
                queries.to(self.dtype).contiguous(),
                cache.keys,
                cache.values,
                out,
                self.indices.runs,
                self.indices.tables,
            ),
            out if scoring.sinks is None else scoring.sinks,
            *(float(scoring.scale), float(scoring.softcap), scoring.window or ENDLESS, scoring.chunk or ENDLESS),
            *(kv_heads, group, key_dim, value_dim, _width(key_dim), _width(value_dim), self.block_size, tile, stride),
            *(bool(scoring.softcap), scoring.sinks is not None),
            num_stages=2,
        )
        return out

    def compile(self, forward: Callable[[], Tensor]) -> Forward:
        """A step of one token a sequence is padded to the next graph's size. Padding writes to the spare block."""
        eager, most = super().compile(forward), self.capacity
        if self._record is None:
            return eager
        sizes = GRAPH_SIZES[: bisect.bisect_left(GRAPH_SIZES, most.sequences) + 1]
        padding = Span(-1, [0], 0, [triton.cdiv(most.cache_tokens, self.block_size)], 1)
        length = sizes[-1] * (8 + triton.cdiv(most.context, self.block_size)) + 1
        inputs, graphs = torch.zeros(length, dtype=torch.int64, device=self.device), {}
        with torch.inference_mode():
            for size in reversed(sizes):
                self.begin([padding] * size, inputs)
                graphs[size] = self._record(lambda: forward().float())

        @torch.inference_mode()
        def run(spans: Sequence[Span]) -> Tensor:
            if len(spans) > sizes[-1] or any(len(span.tokens) != 1 or span.logit_rows != 1 for span in spans):
                return eager(spans)
            size = sizes[bisect.bisect_left(sizes, len(spans))]
            self.begin([*spans, *[padding] * (size - len(spans))], inputs)
            return graphs[size]()[: len(spans)]

        return run
