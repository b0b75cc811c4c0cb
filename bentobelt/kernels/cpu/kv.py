"""One layer's KV cache."""

from dataclasses import dataclass

import torch

from bentobelt.kernels.cpu import attention, tile, weights
from bentobelt.kernels.cpu.isa import HAS_FLOAT16, TALL, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.interface import Attention, Capacity

RUN_LENGTH = 2 * TALL  # prompt tokens that attend together, reading each key once


@dataclass(frozen=True)
class AttentionState:
    fields: dict[str, torch.Tensor | float | None]  # of `program.OP`, for STORE and ATTEND
    query_width: int
    scratch_floats: int


def attention_state(layer: Attention, dtype: torch.dtype, capacity: Capacity) -> AttentionState:
    """`dtype` is that of the weights. Beside int16, the cache is 16-bit floats."""
    size = round_up(capacity.cache_tokens, WIDTH) * layer.kv_heads * round_up(layer.dim, WIDTH) * dtype.itemsize
    # Each field of Attention is a field of `program.OP` too.
    fields = dict(vars(layer), kind=_kind(dtype), keys=pages(size), values=pages(size))
    queries = RUN_LENGTH * layer.heads // layer.kv_heads
    return AttentionState(
        fields, layer.heads * layer.dim, attention.scratch_floats(queries, layer.dim, capacity.context)
    )


def _kind(dtype: torch.dtype) -> int:
    if dtype == torch.int16:
        return tile.FLOAT16 if HAS_FLOAT16 else tile.BFLOAT16
    return weights.KINDS[dtype]
