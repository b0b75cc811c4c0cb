"""Paged attention on the tile. A block is WIDTH tokens.

keys     [block, kv_head, dim, token]                  a panel over tokens
values   [block, kv_head, dim / WIDTH, token, WIDTH]   panels over the head's width
queries  [kv_head, row, group, dim]                    so a run's queries for one kv_head are evenly spaced
"""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.dense import rms_norm
from bentobelt.kernels.cpu.isa import WIDTH, kernel
from bentobelt.kernels.cpu.program import step_at
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, peak, write
from bentobelt.kernels.cpu.tile import line_bytes, multiply


@kernel
def padded(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH * WIDTH


@kernel
def _rotate(op: Any, source: int, gain: int, position: int, target: int, spare: int) -> None:
    x, out, half = floats(source), floats(target), op.dim // 2
    if gain:
        rms_norm(x, floats(gain), floats(spare), op.dim, op.eps)
        x = floats(spare)
    if op.rotary:
        turn = floats(op.rotary + position * op.dim * 4)
        for i in range(half):
            out[i] = x[i] * turn[i] - x[half + i] * turn[half + i]
        for i in range(half):
            out[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i]
    else:
        for i in range(op.dim):
            out[i] = x[i]


@kernel
def store(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a row: norm and rotate its queries and keys, and put its keys and values in the cache."""
    step, kind, dim, group = step_at(op.step), op.kind, op.dim, op.heads // op.kv_heads
    head, spare = dim * 4, scratch + dim * 4
    for row in range(first, last):
        x, position = op.x + row * op.x_stride, np.int64(ints(step.positions)[row])
        block, token = divmod(ints(step.slots)[row], WIDTH)
        for h in range(op.heads):
            place = (h // group * step.row_count + row) * group + h % group
            _rotate(op, x + h * head, op.query_gain, position, op.queries + place * head, spare)
        for h in range(op.kv_heads):
            _rotate(op, x + (op.heads + h) * head, op.key_gain, position, scratch, spare)
            key, value = floats(scratch), floats(x + (op.heads + op.kv_heads + h) * head)
            panel = (block * op.kv_heads + h) * padded(dim) * line_bytes(kind)
            keys, values = op.keys + panel, op.values + panel
            for i in range(dim):
                write(kind, keys, i * WIDTH + token, key[i])
            for column in range(0, dim, WIDTH):
                for i in range(min(WIDTH, dim - column)):
                    write(kind, values, (column + token) * WIDTH + i, value[column + i])


@kernel
def _softmax(address: int, low: int, high: int, end: int, scale: float) -> Any:
    """Turn scores[low:high] into weights, zero the rest of [0:end], and return their sum.

    The loop starts and ends on block edges, so its order depends on `low` and `high` alone.
    """
    scores, start = floats(address), low // WIDTH * WIDTH
    seen, count = floats(address + start * 4), padded(high) - start
    for i in range(start, low):
        scores[i] = -np.inf
    for i in range(high, padded(high)):
        scores[i] = -np.inf
    top, total = peak(seen, count), f32(0)
    for i in range(count):
        seen[i] = exp((seen[i] - top) * scale)
        total += seen[i]
    for i in range(start):
        scores[i] = 0
    for i in range(padded(high), end):
        scores[i] = 0
    return total


@kernel
def attend(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is one run and one kv_head. Scores sum in order of dim, and outputs in order of position.

    Positions that a row must not see have weight zero, which leaves its sums as they would be alone.
    """
    step, dim, group = step_at(op.step), op.dim, op.heads // op.kv_heads
    line = line_bytes(op.kind)
    head_bytes = padded(dim) * line
    block_bytes = op.kv_heads * head_bytes
    for task in range(first, last):
        h, index = divmod(task, step.run_count)
        run = ints(step.runs + index * 16)
        row, rows, position = run[0], run[1] * group, run[2]
        skipped = max(0, position + 1 - op.window) // WIDTH if op.window else 0
        table, position = step.tables + (run[3] + skipped) * 4, position - skipped * WIDTH
        end = position + run[1]
        mixed, totals = scratch, floats(scratch + rows * padded(dim) * 4)
        scores, stride = scratch + padded(rows * (padded(dim) + 1)) * 4, (padded(end) | 16) * 4 + WIDTH * 8
        queries = (op.queries + (h * step.row_count + row) * group * dim * 4, dim * 4)
        for i in range(padded(end) // WIDTH):
            keys = (op.keys + h * head_bytes, dim, table + i * 4, block_bytes, dim, 0)
            multiply(op.kind, rows, queries, keys, (scores + i * WIDTH * 4, stride, 0))
        for r in range(rows):
            high = position + r // group + 1
            low = max(0, high - op.window) if op.window else 0
            totals[r] = _softmax(scores + r * stride, low, high, end, f32(1) / np.sqrt(f32(dim)))
        for column in range(0, dim, WIDTH):
            values = (op.values + h * head_bytes + column * line, end, table, block_bytes, WIDTH, 0)
            multiply(op.kind, rows, (scores, stride), values, (mixed + column * 4, padded(dim) * 4, 0))
        for r in range(rows):
            out = floats(op.out + (row + r // group) * op.out_stride + (h * group + r % group) * dim * 4)
            sums, share = floats(mixed + r * padded(dim) * 4), f32(1) / totals[r]
            for i in range(dim):
                out[i] = sums[i] * share
