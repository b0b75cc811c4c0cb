"""The kernel interface on a GPU: the PyTorch one, with its slow parts replaced and its decode steps captured."""

import bisect
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from bentobelt.kernels.batch import RUN_FIELDS, Span
from bentobelt.kernels.cuda import fused
from bentobelt.kernels.cuda.attention import paged_attention
from bentobelt.kernels.cuda.graphs import Replay
from bentobelt.kernels.cuda.products import TritonProducts, or_unread
from bentobelt.kernels.interface import Attention, Capacity, Forward
from bentobelt.kernels.pytorch.backend import AttentionOptions, Cache, TorchKernels

GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
ENDLESS = 2**30  # a window or a segment that no position reaches
MIN_TILE = 16  # `tl.dot` takes nothing smaller
WIDE_HEAD_BYTES = 256  # wider heads get smaller tiles, to stay within shared memory
INDICES_PER_DECODE = 4 + RUN_FIELDS  # its token, position, slot and logit row, and its run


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
        self.products = TritonProducts(dtype, device)
        self._record = record

    def norm(self, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        rows, dim = x.shape
        out = torch.empty_like(x)
        if rows:
            warps = 4 if dim <= 2048 else 8
            fused.rms_norm[(rows,)](x, norm_weight, out, eps, DIM=dim, WIDTH=_width(dim), num_warps=warps)
        return out

    def rotate_and_store(self, qkv: Tensor, attention: Attention, cache: Cache) -> Tensor:
        queries = qkv.new_empty(len(qkv), attention.heads, attention.dim)
        fused.rotate_and_store[len(qkv), attention.heads + attention.kv_heads](
            qkv=qkv,
            queries=queries,
            keys=cache.keys,
            values=cache.values,
            key_scales=or_unread(cache.key_scales, qkv),
            value_scales=or_unread(cache.value_scales, qkv),
            positions=self.indices.positions,
            slots=self.indices.slots,
            rotary=or_unread(attention.rotary, qkv),
            query_norm_weight=or_unread(attention.query_norm_weight, qkv),
            key_norm_weight=or_unread(attention.key_norm_weight, qkv),
            eps=attention.eps,
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            DIM=attention.dim,
            WIDTH=_width(attention.dim),
            ROTARY_DIM=0 if attention.rotary is None else attention.rotary_dim,
            INT8=cache.key_scales is not None,
            NORMS=attention.query_norm_weight is not None,
            num_warps=1,
        )
        return queries

    def paged_attention(self, queries: Tensor, cache: Cache, options: AttentionOptions) -> Tensor:
        rows, heads, key_dim = queries.shape
        _, kv_heads, value_dim = cache.values.shape
        group = heads // kv_heads
        runs = len(self.indices.runs) // RUN_FIELDS
        longest_run = min(self.run_length, rows - runs + 1)  # at most: every other run has a row
        tile_positions = 32 if _width(key_dim) * self.dtype.itemsize > WIDE_HEAD_BYTES else 64
        tile_queries = MIN_TILE if longest_run == 1 else tile_positions
        out = queries.new_empty(rows, heads, value_dim)
        paged_attention[runs, kv_heads, triton.cdiv(longest_run * group, tile_queries)](
            queries=queries.to(self.dtype).contiguous(),
            keys=cache.keys,
            values=cache.values,
            key_scales=or_unread(cache.key_scales, out),
            value_scales=or_unread(cache.value_scales, out),
            out=out,
            runs=self.indices.runs,
            tables=self.indices.tables,
            sinks=or_unread(options.sinks, out),
            scale=float(options.scale),
            softcap=float(options.softcap),
            window=options.window or ENDLESS,
            segment=options.segment or ENDLESS,
            KV_HEADS=kv_heads,
            GROUP=group,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            KEY_WIDTH=_width(key_dim),
            VALUE_WIDTH=_width(value_dim),
            BLOCK_SIZE=self.block_size,
            RUN_FIELDS=RUN_FIELDS,
            TILE_QUERIES=tile_queries,
            TILE_POSITIONS=tile_positions,
            CAPPED=bool(options.softcap),
            SINKS=options.sinks is not None,
            INT8=cache.key_scales is not None,
            num_stages=2,
        )
        return out

    def compile(self, forward: Callable[[], Tensor]) -> Forward:
        """A step of one token a sequence is padded to the next graph's size. Padding writes to the spare block."""
        eager = super().compile(forward)
        if self._record is None:
            return eager
        sizes = GRAPH_SIZES[: bisect.bisect_left(GRAPH_SIZES, self.capacity.sequences) + 1]
        padding = Span(sequence=-1, tokens=[0], start=0, blocks=[self.spare_block], logit_count=1)
        inputs = self._graph_inputs(sizes[-1])
        graphs = {}
        with torch.inference_mode():
            for size in reversed(sizes):
                self.begin([padding] * size, into=inputs)
                graphs[size] = self._record(lambda: forward().float())

        @torch.inference_mode()
        def run(spans: Sequence[Span]) -> Tensor:
            if len(spans) > sizes[-1] or not all(map(_is_decode, spans)):
                return eager(spans)
            size = sizes[bisect.bisect_left(sizes, len(spans))]
            self.begin(list(spans) + [padding] * (size - len(spans)), into=inputs)
            return graphs[size]()[: len(spans)]

        return run

    def _graph_inputs(self, sequences: int) -> Tensor:
        """Room for the indices of any decode step, and for the tables' spare entry."""
        max_blocks = triton.cdiv(self.capacity.context, self.block_size)
        return torch.zeros(sequences * (INDICES_PER_DECODE + max_blocks) + 1, dtype=torch.int64, device=self.device)


def _is_decode(span: Span) -> bool:
    return len(span.tokens) == 1 and span.logit_count == 1


def _width(dim: int) -> int:
    """Triton's ranges are powers of two."""
    return max(MIN_TILE, 1 << (dim - 1).bit_length())
