"""The backend for a GPU: the reference one, with programs fused, slow parts replaced, and steps captured."""

from collections.abc import Mapping, Sequence

import torch
import triton
from torch import Tensor

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Activation, KVCache
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.cuda import fused, recurrent
from bentobelt.kernels.cuda.adapters import TILE_ROWS, TritonAdapters
from bentobelt.kernels.cuda.attending import Runs, attend
from bentobelt.kernels.cuda.card import MAX_REGISTERS, MIN_TILE, width_of
from bentobelt.kernels.cuda.encoder import GraphedEncoder
from bentobelt.kernels.cuda.graphs import Record
from bentobelt.kernels.cuda.products import TritonProducts, or_unread
from bentobelt.kernels.cuda.steps import GraphedSteps
from bentobelt.kernels.interface import Adapter, AttentionOptions, Capacity, Encoder, Forward, LoadedProgram, StepRows
from bentobelt.kernels.reference.adapters import DenseAdapter
from bentobelt.kernels.reference.backend import FixedInputs, ReferenceBackend
from bentobelt.kernels.reference.cache import LayerCache
from bentobelt.kernels.reference.encoder import PackedTexts
from bentobelt.kernels.reference.matrices import Matrix
from bentobelt.kernels.reference.products import ACTIVATIONS
from bentobelt.lowrank import Update
from bentobelt.quantized import Weight

CONV_COLUMNS = 256
SCAN_COLUMNS = 32


class TritonBackend(TritonProducts, ReferenceBackend):
    fuses = True
    run_length = 64

    def __init__(self, dtype: torch.dtype, device: torch.device, record: Record | None = None) -> None:
        """With no `record`, it captures no graphs."""
        super().__init__(dtype, device)
        self._record = record
        self._graphs: list[GraphedSteps] = []  # of each program
        self._adapters: TritonAdapters
        self._sites: dict[Matrix, int] = {}

    def allocate(self, caches: Sequence[KVCache], capacity: Capacity) -> CacheLayout:
        self._graphs = []
        self._adapters = TritonAdapters(self.dtype, self.device, capacity)
        return super().allocate(caches, capacity)

    def matrix(
        self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None, experts: int = 0
    ) -> Matrix:
        matrix = super().matrix(*parts, bias=bias, gate=gate, experts=experts)
        self._sites[matrix] = len(self._sites)
        return matrix

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Adapter:
        if not self._adapters.work:
            return super().adapter(updates)
        self.segment_length = TILE_ROWS
        return self._adapters.pack({self._sites[matrix]: own for matrix, own in updates.items()}, len(self._sites))

    def begin(self, spans: Sequence[Span], into: FixedInputs | None = None) -> StepRows:
        rows = super().begin(spans, into)
        if self._launches_adapters:
            self._adapters.begin(self.segments)
        return rows

    def add_updates(self, matrix: Matrix, x: Tensor, out: Tensor, on_logit_rows: bool) -> None:
        if self._launches_adapters:
            self._adapters.add_updates(self._sites[matrix], x, out, on_logit_rows, spans=self.shape.runs)
        else:
            super().add_updates(matrix, x, out, on_logit_rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, dim = x.shape
        out = x.new_empty(rows, dim)
        if rows:
            warps = 4 if dim <= 2048 else 8
            fused.rms_norm[(rows,)](x.contiguous(), weight, out, eps, DIM=dim, WIDTH=width_of(dim), num_warps=warps)
        return out

    def attend_in_program(self, value: nodes.Attend, loaded: LoadedProgram, inputs: list[Tensor]) -> Tensor:
        cache = self.caches[loaded.layers[value]]
        kv_heads, dim, *_ = value.cache
        options = self.attention_options(value, loaded)
        if len(inputs) == 1:
            return self.paged_attention(inputs[0].unflatten(1, (-1, dim)), cache, options)
        queries, keys, values = inputs[0], inputs[1], inputs[-1]
        heads = queries.shape[1] // dim
        out = queries.new_empty(len(queries), heads, dim)
        query_norm, key_norm = [loaded.norms[norm].weight for norm in value.norms] or [out, out]
        fused.rotate_and_store[len(out), heads + kv_heads](
            new_queries=queries,
            new_keys=keys,
            new_values=values,
            queries=out,
            keys=cache.keys,
            values=cache.values,
            key_scales=or_unread(cache.key_scales, out),
            value_scales=or_unread(cache.value_scales, out),
            positions=self.indices.positions,
            slots=self.indices.slots[cache.table],
            rotary=self.rotary_tables[value.rotary] if value.rotary else out,
            query_norm_weight=query_norm,
            key_norm_weight=key_norm,
            eps=value.norms[0].eps if value.norms else 0.0,
            QUERY_STRIDE=queries.stride(0),
            KEY_STRIDE=keys.stride(0),
            VALUE_STRIDE=values.stride(0),
            PAGE_STRIDE=cache.keys.stride(0),
            BLOCK_SIZE=self.block_size,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            WIDTH=width_of(dim),
            ROTARY_DIM=value.rotary.dim if value.rotary else 0,
            INT8=cache.key_scales is not None,
            NORMS=bool(value.norms),
            HADAMARD_STAGES=cache.rotation.bit_length() - 1,
            LATENT=value.cache.is_latent,
            num_warps=1,
        )
        return out if value.only_stores else self.paged_attention(out, cache, options)

    def conv(self, value: nodes.CausalConv, x: Tensor, states: Tensor, loaded: LoadedProgram) -> Tensor:
        out = x.new_empty(x.shape)
        recurrent.conv[len(self.indices.spans), triton.cdiv(value.width, CONV_COLUMNS)](
            x=x,
            conv_weight=loaded.parameters[value.weight],
            bias=loaded.parameters[value.bias or value.weight],
            states=states,
            spans=self.indices.spans,
            saves=self.indices.saves,
            out=out,
            X_STRIDE=x.stride(0),
            SLOT_STRIDE=states.stride(0),
            DIM=value.width,
            TAPS=value.taps,
            BIAS=value.bias is not None,
            SILU=value.activation == "silu",
            TILE_ROWS=1 if self.shape.longest_run == 1 else MIN_TILE,
            WIDTH=CONV_COLUMNS,
        )
        return out if value.activation in (None, "silu") else ACTIVATIONS[value.activation](out)

    def scan(self, value: nodes.Scan, inputs: list[Tensor], states: Tensor, loaded: LoadedProgram) -> Tensor:
        q, k, v, dt = inputs[:4]
        beta = inputs[-1]
        out = v.new_empty(v.shape)
        parameters = (loaded.parameters[each] for each in (value.a_log, value.dt_bias, value.skip or value.a_log))
        recurrent.scan[len(self.indices.spans), value.heads, triton.cdiv(value.value_dim, SCAN_COLUMNS)](
            *(q, k, v, dt, beta, *parameters, states, self.indices.spans, self.indices.saves, out),
            *(each.stride(0) for each in (q, k, v, dt, beta, states)),
            HEADS=value.heads,
            GROUP=value.heads // value.key_heads,
            KEY_DIM=value.key_dim,
            VALUE_DIM=value.value_dim,
            KEY_WIDTH=width_of(value.key_dim),
            TILE_COLUMNS=SCAN_COLUMNS,
            DELTA=value.skip is None,
            maxnreg=MAX_REGISTERS,
        )
        return out

    def paged_attention(self, queries: Tensor, cache: LayerCache, options: AttentionOptions) -> Tensor:
        runs = self.indices.runs[-1 if options.is_cross else cache.table]
        step = Runs(runs, self.indices.tables, self.shape.longest_run, self.capacity.context)
        return attend(self.card, cache.turned(queries.to(self.dtype)).contiguous(), cache, options, step)

    def attend_within(
        self, value: nodes.AttendWithin, qkv: list[Tensor], packed: PackedTexts, bias: Tensor | None
    ) -> Tensor:
        """Each row's key and value are a page of their own. Under a mask with holes, positions are not those pages'."""
        if packed.texts.seen:
            return super().attend_within(value, qkv, packed, bias)
        queries, keys, values = (each.unflatten(1, (-1, value.head_dim)) for each in qkv)
        if keys.stride() != values.stride():
            keys, values = keys.contiguous(), values.contiguous()
        ahead = 1 if value.is_causal else value.window
        sees_until = torch.minimum(packed.lengths, packed.positions + ahead) if ahead else packed.lengths
        options = AttentionOptions(value.scale, bias=bias, sees_until=sees_until)
        cache = LayerCache(0, value.window, keys[:, None], values[:, None])
        step = Runs(packed.runs, packed.numbers, self.run_length, context=0)
        return attend(self.card, queries.contiguous(), cache, options, step).flatten(1)

    def compile_encoder(self, loaded: LoadedProgram) -> Encoder:
        if self._record is None or self.reads_on_host or (loaded.layers and not self.capacity.cache_tokens):
            return super().compile_encoder(loaded)
        return GraphedEncoder(self, loaded, self._record)

    def forward_of(self, loaded: LoadedProgram) -> Forward:
        eager = super().forward_of(loaded)
        if self._record is None or self.reads_on_host or not self.capacity.cache_tokens:
            return eager
        graphs = GraphedSteps(self, loaded, self._record)
        self._graphs.append(graphs)

        def forward(spans: Sequence[Span]) -> Tensor:
            is_unusual = any(span.images or isinstance(span.adapter, DenseAdapter) for span in spans)
            shape = None if is_unusual else graphs.shape_for(spans)
            return graphs.run(spans, shape) if shape else eager(spans)

        return forward

    def capture_graphs(self) -> None:
        """Or each is captured when it is first needed."""
        for graphs in self._graphs:
            graphs.capture_all()

    @property
    def _launches_adapters(self) -> bool:
        """In the step that has begun. The paged path has adapters of its own kind."""
        return any(isinstance(segment.adapter, Tensor) for segment in self.segments.of_rows[:1])
