"""The kernel interface in plain PyTorch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.adapters import ANY_ROWS, Stretches
from bentobelt.kernels.batch import RUN_FIELDS, PackedStep, Run, Shape, Span
from bentobelt.kernels.interface import Activation, Adapter, Attention, Capacity, Forward
from bentobelt.kernels.pytorch.adapters import DenseAdapter, add_updates
from bentobelt.kernels.pytorch.cache import Cache as Cache
from bentobelt.kernels.pytorch.matrices import Matrix
from bentobelt.kernels.pytorch.products import TorchProducts
from bentobelt.kernels.transfers import to_device
from bentobelt.lowrank import Update
from bentobelt.quantized import Weight


@dataclass(frozen=True)
class AttentionState:
    attention: Attention
    cache: Cache


@dataclass(frozen=True)
class AttentionOptions:
    """How queries meet keys."""

    scale: float
    window: int = 0
    segment: int = 0  # a token sees only its own segment of this many positions: transformers' "chunked attention"
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]: a score that takes weight and gives no value


@dataclass(frozen=True)
class Indices:
    """A PackedStep on the device, with its runs flattened."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    runs: Tensor
    tables: Tensor


class FixedInputs(NamedTuple):
    """For a graph: every step that is padded to the shape has its indices at the same addresses in the tensor."""

    tensor: Tensor
    shape: Shape


class _RunSlots(NamedTuple):
    rows: slice
    position: int  # of its first row
    slots: Tensor  # of every position up to its last row's


class TorchKernels:
    block_size = 16
    run_length = 256
    stretch_length = ANY_ROWS

    def __init__(self, dtype: torch.dtype, capacity: Capacity, device: torch.device) -> None:
        self.dtype = dtype
        self.capacity = capacity
        self.device = device
        self.products = TorchProducts(dtype, device)
        self.spare_block = math.ceil(capacity.cache_tokens / self.block_size)  # unknown to the scheduler
        self.indices: Indices
        self.shape: Shape  # of the step that has begun
        self.stretches = Stretches([], [])
        self.on_logit_rows = False
        self._caches: list[Cache] = []
        self._fed: Tensor | None = None
        self._run_slots: list[_RunSlots] = []  # found once a step, when first needed

    def matrix(self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        return self.products.matrix(*parts, bias=bias, gate=gate)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True).contiguous()

    def cache(self, kv_heads: int, key_dim: int, value_dim: int) -> Cache:
        """It ends with the spare block, where padding rows write."""
        dtype = torch.int8 if self.capacity.int8_cache else self.dtype
        self._caches.append(Cache.empty(self._slots, kv_heads, key_dim, value_dim, dtype, self.device))
        return self._caches[-1]

    def give_up_cache(self) -> None:
        """All but one block, until `settle`."""
        self._resize(self.block_size)

    def settle(self, capacity: Capacity) -> None:
        """Its context must be no longer than before."""
        self.capacity = capacity
        self._resize(capacity.cache_tokens)

    def feed(self, tokens: Tensor) -> None:
        """What a `fed_token` stands for in the next step."""
        self._fed = tokens

    def attention_state(self, attention: Attention) -> AttentionState:
        return AttentionState(attention, self.cache(attention.kv_heads, attention.dim, attention.dim))

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Adapter:
        return DenseAdapter(updates, self.dtype, self.device)

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        self.on_logit_rows = False
        rows = self.products.lookup(self.indices.tokens, table)
        if scale != 1:
            rows *= scale
        return rows.to(self.dtype)

    def norm(self, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), norm_weight.shape, norm_weight, eps).to(x.dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if not self.stretches.of_rows:
            return self.products.linear(x, matrix, add_to)
        out = self.products.linear(x, Matrix(matrix.parts, gate=None))
        self.add_updates(matrix, x, out)
        if matrix.gate:
            out = self.products.gated(out, matrix.gate)
        return out if add_to is None else add_to.add_(out)

    def add_updates(self, matrix: Matrix, x: Tensor, out: Tensor) -> None:
        """Those of the step's adapters."""
        add_updates(matrix, x, out, self.stretches.of_logit_rows if self.on_logit_rows else self.stretches.of_rows)

    def add(self, x: Tensor, add_to: Tensor, scale: float = 1.0) -> Tensor:
        return add_to.add_(x, alpha=scale)

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return (torch.tanh(x.float() / cap) * cap).to(x.dtype)

    def attend(self, qkv: Tensor, state: AttentionState) -> Tensor:
        attention = state.attention
        queries = self.rotate_and_store(qkv, attention, state.cache)
        options = AttentionOptions(scale=attention.scale, window=attention.window, softcap=attention.softcap)
        return self.paged_attention(queries, state.cache, options).flatten(1)

    def rotate_and_store(self, qkv: Tensor, attention: Attention, cache: Cache) -> Tensor:
        """Returns the queries, [rows, heads, dim]."""
        heads = qkv.unflatten(1, (-1, attention.dim))
        queries, keys, values = heads.split_with_sizes([attention.heads, attention.kv_heads, attention.kv_heads], 1)
        self.store(self._norm_and_rotate(keys, attention.key_norm_weight, attention), values, cache)
        return self._norm_and_rotate(queries, attention.query_norm_weight, attention)

    def store(self, keys: Tensor, values: Tensor, cache: Cache) -> None:
        cache.write(self.indices.slots, keys, values)

    def paged_attention(self, queries: Tensor, cache: Cache, options: AttentionOptions) -> Tensor:
        """[rows, heads, dim] against the cache, to [rows, heads, the values' dim]."""
        rows, heads, _ = queries.shape
        out = queries.new_empty(rows, heads, cache.values.shape[2])
        if not self._run_slots:
            self._run_slots = self._find_run_slots()
        for run in self._run_slots:
            keys, values = cache.read(run.slots)
            out[run.rows] = _attend_run(queries[run.rows].float(), keys, values, run.position, options)
        return out

    def logit_rows(self, x: Tensor) -> Tensor:
        self.on_logit_rows = True
        return x.index_select(0, self.indices.logit_rows)

    def compile(self, forward: Callable[[], Tensor]) -> Forward:
        @torch.inference_mode()
        def run(spans: Sequence[Span]) -> Tensor:
            self.begin(spans)
            return forward().float()

        return run

    def begin(self, spans: Sequence[Span], into: FixedInputs | None = None) -> None:
        """Send a step's indices to the device, in one piece."""
        packed = PackedStep.pack(spans, self.block_size, self.run_length)
        self.shape = into.shape if into else packed.shape
        if into:
            packed = packed.padded(into.shape, spare_slot=self.spare_block * self.block_size)
        arrays = [packed.tokens, packed.positions, packed.slots, packed.logit_rows, packed.runs.ravel(), packed.tables]
        joined = to_device(np.concatenate(arrays, dtype=np.int64), self.device, into.tensor if into else None)
        tokens, positions, slots, logit_rows, runs, tables = joined.split_with_sizes([len(each) for each in arrays])
        if self._fed is not None:
            self._fill_in(tokens, self._fed)
            self._fed = None
        self.indices = Indices(tokens, positions, slots, logit_rows, runs, tables)
        self.stretches = Stretches.find(spans, self.stretch_length)
        self._run_slots = []

    @property
    def _slots(self) -> int:
        return (self.spare_block + 1) * self.block_size

    def _resize(self, cache_tokens: int) -> None:
        self.spare_block = math.ceil(cache_tokens / self.block_size)
        for cache in self._caches:
            cache.resize(self._slots)

    def _fill_in(self, tokens: Tensor, fed: Tensor) -> None:
        drawn = fed.index_select(0, (-1 - tokens).clamp(min=0)).clamp(min=0)  # NO_TOKEN fails its request later
        tokens.copy_(torch.where(tokens < 0, drawn, tokens))

    def _norm_and_rotate(self, heads: Tensor, norm_weight: Tensor | None, attention: Attention) -> Tensor:
        x = heads.float()
        if norm_weight is not None:
            x = functional.rms_norm(x, norm_weight.shape, norm_weight, attention.eps)
        if attention.rotary is not None:
            cos, sin = attention.rotary[self.indices.positions, None].chunk(2, -1)
            low, high = x[..., : attention.rotary_dim].chunk(2, -1)
            x = torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., attention.rotary_dim :]], -1)
        return x.to(heads.dtype)

    def _find_run_slots(self) -> list[_RunSlots]:
        found = []
        for run in map(Run._make, self.indices.runs.view(-1, RUN_FIELDS).tolist()):
            positions = torch.arange(run.position + run.rows, device=self.device)
            blocks = self.indices.tables[run.table_start + positions // self.block_size]
            slots = blocks * self.block_size + positions % self.block_size
            found.append(_RunSlots(slice(run.first_row, run.first_row + run.rows), run.position, slots))
        return found


def _attend_run(queries: Tensor, keys: Tensor, values: Tensor, position: int, options: AttentionOptions) -> Tensor:
    """In the sums, r is a row, h a kv_head, g a head in its group, t a position and d the dim."""
    length, kv_heads, _ = keys.shape
    grouped = queries.unflatten(1, (kv_heads, -1))
    scores = torch.einsum("rhgd,thd->hgrt", grouped, keys) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(_hidden(position, length, options, keys.device), -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., :length]
    return torch.einsum("hgrt,thd->rhgd", weights, values).flatten(1, 2)


def _hidden(position: int, length: int, options: AttentionOptions, device: torch.device) -> Tensor:
    """[rows, length]: what each row must not see, for the rows from `position` on."""
    seen = torch.arange(length, device=device)
    own = seen[position:, None]
    hidden = seen > own
    if options.window:
        hidden |= seen <= own - options.window
    if options.segment:
        hidden |= seen < own - own % options.segment
    return hidden
