"""Writing a step's keys and values into the cache, and its queries for attention. A block is WIDTH tokens.

keys     [page, kv_head, dim, token]                         a panel over tokens
values   [page, kv_head, value_dim / WIDTH, token, WIDTH]    panels over the head's width
queries  [kv_head, row, group, dim]                          so a run's queries for one kv_head are evenly spaced

In an INT8 cache, each head's keys and each head's values in a block end with a float32 scale for each token. A latent
cache has only keys.
"""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.dense import rms_norm
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HALF_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.records import step_at
from bentobelt.kernels.cpu.scalars import (
    f32,
    floats,
    ints,
    longs,
    rank,
    shorts,
    signed_bytes,
    unrank,
    write,
)
from bentobelt.kernels.cpu.tile import INT8, line_bytes

SCALES_BYTES = WIDTH * FLOAT_BYTES  # of a block's tokens, for one head
WORD_BYTES = 8
MAX_INT8 = 127
MIN_SCALE = 1e-30
ROOT_OF_HALF = 0.5**0.5


@kernel
def padded(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH * WIDTH


@kernel
def block_head_bytes(kind: int, lines: int) -> Any:
    """What one head's keys, or its values, take in a block."""
    scales = SCALES_BYTES if kind == INT8 else 0
    return lines * line_bytes(kind) + scales


@kernel
def _norm_and_rotate(op: Any, source: int, norm_weight: int, turns: int, target: int, spare: int) -> None:
    x = floats(source)
    out = floats(target)
    if norm_weight:
        rms_norm(x, floats(norm_weight), floats(spare), op.dim, op.eps)
        x = floats(spare)
    half = op.rotary_dim // 2
    turn = floats(turns)  # cosines, then sines
    for i in range(half):
        out[i] = x[i] * turn[i] - x[half + i] * turn[half + i]
    for i in range(half):
        out[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i]
    for i in range(op.dim - 2 * half):
        out[2 * half + i] = x[2 * half + i]
    if op.kind == INT8 and not op.is_latent:
        _spread(out, op.dim, floats(spare))


@kernel
def _turns(op: Any, row: int) -> Any:
    return op.rotary + ints(step_at(op.step).positions)[row] * op.rotary_dim * FLOAT_BYTES


@kernel
def _spread(x: Any, dim: int, spare: Any) -> None:
    """A Hadamard transform, in blocks of the largest power of two that divides `dim`.

    A key has a few dims far larger than the rest, which would set its scale. Queries turn alike, so scores stay.
    """
    half = dim // 2
    block = 2
    while dim % block == 0:
        for i in range(half):
            spare[i] = x[2 * i] + x[2 * i + 1]
        for i in range(half):
            spare[half + i] = x[2 * i] - x[2 * i + 1]
        for i in range(dim):
            x[i] = spare[i] * f32(ROOT_OF_HALF)
        block *= 2


@kernel
def _encode(kind: int, x: Any, count: int, address: int, scale_address: int) -> None:
    """Write x as the cache keeps it. An INT8's scale is NaN if any of x is not finite."""
    if kind != INT8:
        for i in range(count):
            write(kind, address, i, x[i])
        return
    top = np.int32(0)
    for i in range(count):
        top = max(top, rank(abs(x[i])))
    largest = unrank(top)
    scale = max(largest / f32(MAX_INT8), f32(MIN_SCALE))
    inverse = f32(1) / scale
    for i in range(count):
        signed_bytes(address)[i] = np.int32(np.rint(x[i] * inverse))
    floats(scale_address)[0] = scale if largest < np.inf else f32(np.nan)


@kernel
def _copy_entries(size: int, source: int, count: int, target: int, step: int) -> None:
    """Entries of `size` bytes, from side by side to `step` entries apart."""
    if size == 1:
        for i in range(count):
            signed_bytes(target)[i * step] = signed_bytes(source)[i]
    elif size == HALF_BYTES:
        for i in range(count):
            shorts(target)[i * step] = shorts(source)[i]
    else:
        for i in range(count):
            ints(target)[i * step] = ints(source)[i]


@kernel
def _store_key(op: Any, key: Any, slot: int, kv_head: int, spare: int) -> None:
    block, token = divmod(slot, WIDTH)
    size = block_head_bytes(op.kind, op.dim)
    entry = line_bytes(op.kind) // WIDTH
    head = op.keys + block * op.page_bytes + kv_head * size
    _encode(op.kind, key, op.dim, spare, head + size - SCALES_BYTES + token * FLOAT_BYTES)
    _copy_entries(entry, spare, op.dim, head + token * entry, WIDTH)


@kernel
def _store_value(op: Any, value: Any, slot: int, kv_head: int, spare: int) -> None:
    block, token = divmod(slot, WIDTH)
    size = block_head_bytes(op.kind, padded(op.value_dim))
    line = line_bytes(op.kind)
    head = op.values + block * op.page_bytes + kv_head * size
    _encode(op.kind, value, op.value_dim, spare, head + size - SCALES_BYTES + token * FLOAT_BYTES)
    for column in range(0, op.value_dim, WIDTH):  # whole lines, whose padding only meets sums that nobody reads
        source = longs(spare + column // WIDTH * line)
        target = longs(head + (column + token) * line)
        for i in range(line // WORD_BYTES):
            target[i] = source[i]


@kernel
def store(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a row. Its queries and keys are normed and rotated. Queries go to `out`, the rest to the cache."""
    step = step_at(op.step)
    group = op.heads // op.kv_heads
    head_bytes = op.dim * FLOAT_BYTES
    key = scratch
    spare = scratch + head_bytes
    for row in range(first, last):
        queries = op.x + row * op.x_stride
        keys = op.new_keys + row * op.new_keys_stride
        values = op.new_values + row * op.new_values_stride
        turns = _turns(op, row)
        slot = np.int64(ints(step.slots)[op.table * step.row_count + row] if op.new_keys else 0)
        for head in range(op.heads):
            place = (head // group * step.row_count + row) * group + head % group
            query = op.out + place * head_bytes
            _norm_and_rotate(op, queries + head * head_bytes, op.query_norm_weight, turns, query, spare)
        for head in range(op.kv_heads if op.new_keys else 0):
            _norm_and_rotate(op, keys + head * head_bytes, op.key_norm_weight, turns, key, spare)
            _store_key(op, floats(key), slot, head, spare)
            if not op.is_latent:
                _store_value(op, floats(values + head * op.value_dim * FLOAT_BYTES), slot, head, spare)


@kernel
def rope(op: Any, first: int, last: int, scratch: int) -> None:
    """Alone, where it could not be fused into `store`. A task is a row.

    Any `y` has each row's own turns, `value_dim` of them.
    """
    for row in range(first, last):
        for start in range(0, op.width * FLOAT_BYTES, op.dim * FLOAT_BYTES):
            source = op.x + row * op.x_stride + start
            turns = op.y + row * op.y_stride + start % (op.value_dim * FLOAT_BYTES) if op.y else _turns(op, row)
            _norm_and_rotate(op, source, op.query_norm_weight, turns, op.out + row * op.out_stride + start, scratch)
