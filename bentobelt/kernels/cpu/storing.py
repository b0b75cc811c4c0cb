"""Writing a step's keys and values into the cache, and its queries for attention. A block is WIDTH tokens.

keys     [page, kv_head, dim, token]                         a panel over tokens
values   [page, kv_head, value_dim / WIDTH, token, WIDTH]    panels over the head's width
queries  [kv_head, row, group, dim]                          so a run's queries for one kv_head are evenly spaced

A cache of integers has pairs in its panels: of a key's dims, and of two tokens' values. Each head's keys and each
head's values in a block then end with a float32 scale for each token. A latent cache has only keys.
"""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.dense import rms_norm
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HALF_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.records import step_at
from bentobelt.kernels.cpu.rounding import MAX_BYTE, MAX_ENTRY, quantize
from bentobelt.kernels.cpu.scalars import f32, floats, ints, shorts, signed_bytes
from bentobelt.kernels.cpu.tile import BYTES, FLOAT32, SHORTS, line_bytes

SCALES_BYTES = WIDTH * FLOAT_BYTES  # of a block's tokens, for one head
MAX_VALUE = 4095  # in a cache of int16. The rest of an int32's range is for the sum of the values' weights
ROOT_OF_HALF = 0.5**0.5


@kernel
def padded(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH * WIDTH


@kernel
def depth_of(kind: int, count: int) -> int:
    """The lines that so many dims of keys, or tokens of values, take in a panel."""
    return count if kind == FLOAT32 else (count + 1) // 2


@kernel
def block_head_bytes(kind: int, dim: int) -> Any:
    """What one head's keys, or its values, take in a block."""
    return depth_of(kind, dim) * line_bytes(kind) + (0 if kind == FLOAT32 else SCALES_BYTES)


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
    if op.kind == BYTES and not op.is_latent:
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
def _store_key(op: Any, key: Any, slot: int, kv_head: int, spare: int) -> None:
    block, token = divmod(slot, WIDTH)
    size = block_head_bytes(op.kind, op.dim)
    head = op.keys + block * op.page_bytes + kv_head * size
    if op.kind == FLOAT32:
        for i in range(op.dim):
            floats(head)[i * WIDTH + token] = key[i]
        return
    limit = MAX_BYTE if op.kind == BYTES else MAX_VALUE if op.is_latent else MAX_ENTRY
    floats(head + size - SCALES_BYTES)[token] = quantize(key, op.dim, f32(limit), spare)
    for pair in range(depth_of(op.kind, op.dim)):
        place = pair * WIDTH + token
        if op.kind == SHORTS:
            ints(head)[place] = ints(spare)[pair]
        else:
            signed_bytes(head)[2 * place] = shorts(spare)[2 * pair]
            signed_bytes(head)[2 * place + 1] = shorts(spare)[2 * pair + 1]


@kernel
def _store_value(op: Any, value: int, slot: int, kv_head: int, spare: int) -> None:
    """Nothing of the token's neighbour is written, since another thread may have that one."""
    block, token = divmod(slot, WIDTH)
    size = block_head_bytes(op.kind, padded(op.value_dim))
    head = op.values + block * op.page_bytes + kv_head * size
    if op.kind != FLOAT32:
        limit = MAX_BYTE if op.kind == BYTES else MAX_VALUE
        floats(head + size - SCALES_BYTES)[token] = quantize(floats(value), op.value_dim, f32(limit), spare)
    for column in range(0, op.value_dim, WIDTH):
        line = head + (depth_of(op.kind, column + token + 1) - 1) * line_bytes(op.kind)
        count = min(WIDTH, op.value_dim - column)
        rounded = shorts(spare + column * HALF_BYTES)
        if op.kind == FLOAT32:
            for i in range(count):
                floats(line)[i] = floats(value)[column + i]
        elif op.kind == SHORTS:
            for i in range(count):
                shorts(line)[2 * i + token % 2] = rounded[i]
        else:
            for i in range(count):
                signed_bytes(line)[2 * i + token % 2] = rounded[i]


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
                _store_value(op, values + head * op.value_dim * FLOAT_BYTES, slot, head, spare)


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
