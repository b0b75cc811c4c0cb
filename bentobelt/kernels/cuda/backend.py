"""The kernel interface on a GPU: the PyTorch one, with its slow parts replaced and its small steps captured."""

from collections.abc import Callable, Mapping, Sequence

import torch
import triton
from torch import Tensor

from bentobelt.kernels.batch import RUN_FIELDS, Span
from bentobelt.kernels.cuda import fused
from bentobelt.kernels.cuda.adapters import TILE_ROWS, TritonAdapters
from bentobelt.kernels.cuda.attention import join_splits, paged_attention
from bentobelt.kernels.cuda.graphs import Replay
from bentobelt.kernels.cuda.products import TritonProducts, or_unread
from bentobelt.kernels.cuda.steps import GraphedSteps
from bentobelt.kernels.interface import Activation, Adapter, Attention, Capacity, Forward
from bentobelt.kernels.pytorch.adapters import DenseAdapter
from bentobelt.kernels.pytorch.backend import AttentionOptions, Cache, FixedInputs, TorchKernels
from bentobelt.kernels.pytorch.matrices import Matrix
from bentobelt.lowrank import Update
from bentobelt.quantized import Weight

ENDLESS = 2**30  # a window or a segment that no position reaches
MIN_TILE = 16  # `tl.dot` takes nothing smaller
WIDE_HEAD_BYTES = 256  # wider heads get smaller tiles, to stay within shared memory
MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 2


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
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        self._record = record
        self._graphs: GraphedSteps | None = None
        self._cache_stays = True
        self._adapters = TritonAdapters(dtype, device, capacity)
        self._sites: dict[Matrix, int] = {}

    def matrix(self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        matrix = super().matrix(*parts, bias=bias, gate=gate)
        self._sites[matrix] = len(self._sites)
        return matrix

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Adapter:
        if not self._adapters.work:
            return super().adapter(updates)
        self.stretch_length = TILE_ROWS
        return self._adapters.pack({self._sites[matrix]: own for matrix, own in updates.items()}, len(self._sites))

    def begin(self, spans: Sequence[Span], into: FixedInputs | None = None) -> None:
        super().begin(spans, into)
        if self._launches_adapters:
            self._adapters.begin(self.stretches)

    def add_updates(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        if self._launches_adapters:
            self._adapters.add_updates(self._sites[matrix], x, out, self.on_logit_rows, spans=self.shape.runs)
        else:
            super().add_updates(matrix, x, out)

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
        longest_run = self.shape.longest_run
        tile_positions = 32 if _width(key_dim) * self.dtype.itemsize > WIDE_HEAD_BYTES else 64
        tile_queries = MIN_TILE if longest_run == 1 else tile_positions
        out = queries.new_empty(rows, heads, value_dim)
        splits = self._splits(kv_heads * (rows if longest_run == 1 else triton.cdiv(rows * group, tile_queries)))
        parts = rows * heads * splits if splits > 1 else 1
        partial_sums = out.new_empty(parts, value_dim, dtype=torch.float32)
        partial_weights = out.new_empty(parts, 2, dtype=torch.float32)
        paged_attention[self.shape.runs, kv_heads, triton.cdiv(longest_run * group, tile_queries) * splits](
            queries=queries.to(self.dtype).contiguous(),
            keys=cache.keys,
            values=cache.values,
            key_scales=or_unread(cache.key_scales, out),
            value_scales=or_unread(cache.value_scales, out),
            out=out,
            partial_sums=partial_sums,
            partial_weights=partial_weights,
            runs=self.indices.runs,
            tables=self.indices.tables,
            sinks=or_unread(options.sinks, out),
            scale=float(options.scale),
            softcap=float(options.softcap),
            window=options.window or ENDLESS,
            segment=options.segment or ENDLESS,
            splits=splits,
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
            SPLIT=splits > 1,
            num_stages=2,
        )
        if splits > 1:
            widths = {"VALUE_DIM": value_dim, "VALUE_WIDTH": _width(value_dim), "MAX_SPLITS": MAX_SPLITS}
            join_splits[(rows * heads,)](partial_sums, partial_weights, out, splits, **widths)
        return out

    def compile(self, forward: Callable[[], Tensor]) -> Forward:
        eager = super().compile(forward)
        if self._record is None:
            return eager
        graphs = self._graphs = GraphedSteps(self, forward, self._record)

        def run(spans: Sequence[Span]) -> Tensor:
            has_dense_adapter = any(isinstance(span.adapter, DenseAdapter) for span in spans)
            shape = graphs.shape_for(spans) if self._cache_stays and not has_dense_adapter else None
            return graphs.run(spans, shape) if shape else eager(spans)

        return run

    def give_up_cache(self) -> None:
        """Before any step, since a graph keeps the cache's addresses."""
        super().give_up_cache()
        self._cache_stays = False

    def settle(self, capacity: Capacity) -> None:
        super().settle(capacity)
        self._cache_stays = True
        if self._graphs:
            self._graphs.capture_all()

    @property
    def _launches_adapters(self) -> bool:
        """In the step that has begun. The paged path has adapters of its own kind."""
        return any(isinstance(stretch.adapter, Tensor) for stretch in self.stretches.of_rows[:1])

    def _splits(self, programs: int) -> int:
        """Into how many stretches to cut the context, so that a few sequences still keep the whole card busy."""
        return max(1, min(MAX_SPLITS, PROGRAMS_PER_PROCESSOR * self.processors // programs))


def _width(dim: int) -> int:
    """Triton's ranges are powers of two."""
    return max(MIN_TILE, 1 << (dim - 1).bit_length())
