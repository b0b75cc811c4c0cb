"""One layer's KV cache, in the layout that `attention` reads."""

from dataclasses import dataclass

import torch

from bentobelt.kernels.cpu import attention, tile
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HAS_FLOAT16, TALL, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.interface import Attention, Capacity

RUN_LENGTH = 2 * TALL  # prompt tokens that attend together, reading each key once
KINDS = {  # by the dtype of the weights
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16 if HAS_FLOAT16 else tile.FLOAT32,
    torch.int16: tile.FLOAT16 if HAS_FLOAT16 else tile.BFLOAT16,
}

Fields = dict[str, torch.Tensor | float | None]  # of `program.OP`, for STORE and ATTEND


@dataclass(frozen=True)
class AttentionState:
    fields: Fields
    query_width: int
    scratch_floats: int


def attention_state(layer: Attention, dtype: torch.dtype, capacity: Capacity) -> AttentionState:
    # Each field of Attention is a field of `program.OP` too.
    fields = vars(layer) | allocate(layer.kv_heads, layer.dim, layer.dim, dtype, capacity)
    scratch = scratch_floats(layer.heads // layer.kv_heads, layer.dim, capacity)
    return AttentionState(fields, layer.heads * layer.dim, scratch)


def allocate(kv_heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, capacity: Capacity) -> Fields:
    """A new cache, as the fields that say where it is and how it is laid out."""
    kind = _kind(dtype, capacity.int8_cache)
    heads = round_up(capacity.cache_tokens, WIDTH) * kv_heads
    return {
        "kind": kind,
        "kv_heads": kv_heads,
        "dim": key_dim,
        "value_dim": value_dim,
        "keys": pages(heads * _head_bytes(kind, key_dim)),
        "values": pages(heads * _head_bytes(kind, round_up(value_dim, WIDTH))),
    }


def token_bytes(kv_heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, int8_cache: bool) -> int:
    """What one token takes in one layer's cache."""
    kind = _kind(dtype, int8_cache)
    return kv_heads * (_head_bytes(kind, key_dim) + _head_bytes(kind, round_up(value_dim, WIDTH)))


def scratch_floats(group: int, dim: int, capacity: Capacity) -> int:
    """For each thread, if `group` heads share a kv_head, and no key or value is wider than `dim`."""
    return attention.scratch_floats(RUN_LENGTH * group, dim, capacity.context)


def _kind(dtype: torch.dtype, int8_cache: bool) -> int:
    return tile.INT8 if int8_cache else KINDS[dtype]


def _head_bytes(kind: int, entries: int) -> int:
    scale = FLOAT_BYTES if kind == tile.INT8 else 0
    return entries * tile.entry_bytes(kind) + scale
