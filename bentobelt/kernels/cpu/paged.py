"""The CPU's attention alone, on tensors, for the paged path."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import kv, program
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.steps import CurrentStep
from bentobelt.kernels.cpu.team import Team
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.pytorch.backend import AttentionOptions


@dataclass(frozen=True)
class Indices:
    """What a model needs of a PackedStep."""

    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor


@dataclass(frozen=True)
class Cache:
    kv_heads: int
    key_dim: int
    value_dim: int
    token_bytes: int
    ops: NDArray[np.void]  # STORE, ATTEND and END
    fields: kv.Fields  # keeps alive what `ops` point to


class CpuAttention:
    """Tensors may have any strides and any float dtype."""

    block_size = WIDTH

    def __init__(self, dtype: torch.dtype, capacity: Capacity, threads: int) -> None:
        self.indices: Indices
        self._dtype = dtype
        self._capacity = capacity
        self._team = Team(threads)
        self._step = CurrentStep(capacity, threads)
        self._scratch = torch.empty(self._team.threads, 0)
        self._waiting: tuple[Tensor, Tensor, Cache] | None = None

    def cache(self, kv_heads: int, key_dim: int, value_dim: int) -> Cache:
        fields = kv.allocate(kv_heads, key_dim, value_dim, self._dtype, self._capacity)
        self._step.kv_heads = kv_heads
        ops = np.zeros(3, program.OP)
        ops["code"] = (program.STORE, program.ATTEND, program.END)
        ops["step"] = self._step.record.ctypes.data
        ops["rows"] = self._step.record["row_count"].ctypes.data
        for name, value in fields.items():
            ops[name] = value.data_ptr() if isinstance(value, Tensor) else value
        token_bytes = kv.token_bytes(kv_heads, key_dim, value_dim, self._dtype, self._capacity.int8_cache)
        return Cache(kv_heads, key_dim, value_dim, token_bytes, ops, fields)

    def begin(self, spans: Sequence[Span]) -> None:
        self._step.begin(spans)
        packed = self._step.packed
        self.indices = Indices(_longs(packed.tokens), _longs(packed.positions), _longs(packed.logit_rows))

    def store(self, keys: Tensor, values: Tensor, cache: Cache) -> None:
        """Each is [rows, kv_heads, dim]. They are written by the `paged_attention` that must follow."""
        self._waiting = (keys, values, cache)

    def paged_attention(self, queries: Tensor, cache: Cache, options: AttentionOptions) -> Tensor:
        """[rows, heads, dim] against the cache, to [rows, heads, the values' dim]."""
        qkv = self._join(queries, cache)
        rows, heads, _ = queries.shape
        by_kv_head = qkv.new_empty(queries.shape)
        out = qkv.new_empty(rows, heads, cache.value_dim)
        scratch = self._scratch_for(heads, cache)
        store = cache.ops[0]
        attend = cache.ops[1]
        for op in (store, attend):
            op["heads"] = heads
            op["scratch"] = scratch.data_ptr()
            op["scratch_stride"] = scratch.stride(0) * FLOAT_BYTES
        store["x"] = qkv.data_ptr()
        store["x_stride"] = qkv.stride(0) * FLOAT_BYTES
        store["out"] = by_kv_head.data_ptr()
        attend["x"] = by_kv_head.data_ptr()
        attend["out"] = out.data_ptr()
        attend["out_stride"] = out.stride(0) * FLOAT_BYTES
        attend["scale"] = options.scale
        attend["window"] = options.window
        attend["segment"] = options.segment
        attend["softcap"] = options.softcap
        attend["sinks"] = 0
        if options.sinks is not None:
            sinks = options.sinks.float().reshape(heads).contiguous()
            attend["sinks"] = sinks.data_ptr()
        self._team.run(cache.ops)
        return out.to(queries.dtype)

    def _join(self, queries: Tensor, cache: Cache) -> Tensor:
        """Side by side with the keys and values that wait, in float32. The kernels trust their shapes."""
        if self._waiting is None or self._waiting[2] is not cache:
            raise ValueError("attention must follow a store into its cache")
        keys, values, _ = self._waiting
        self._waiting = None
        rows = len(self._step.packed.tokens)
        heads = queries.shape[1]
        if (
            heads % cache.kv_heads
            or queries.shape != (rows, heads, cache.key_dim)
            or keys.shape != (rows, cache.kv_heads, cache.key_dim)
            or values.shape != (rows, cache.kv_heads, cache.value_dim)
        ):
            shapes = [list(each.shape) for each in (queries, keys, values)]
            raise ValueError(f"queries, keys and values of shapes {shapes} do not fit their step and cache")
        return torch.cat([queries.flatten(1), keys.flatten(1), values.flatten(1)], 1).float()

    def _scratch_for(self, heads: int, cache: Cache) -> Tensor:
        """A row for each thread."""
        floats = kv.scratch_floats(heads // cache.kv_heads, max(cache.key_dim, cache.value_dim), self._capacity)
        if floats > self._scratch.shape[1]:
            threads = self._team.threads
            self._scratch = pages(threads * round_up(floats, WIDTH) * FLOAT_BYTES).view(torch.float32).view(threads, -1)
        return self._scratch


def _longs(array: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(array.astype(np.int64))
