"""Paged attention on the tile. A block is WIDTH tokens.

keys     [block, kv_head, dim, token]                  a panel over tokens
values   [block, kv_head, dim / WIDTH, token, WIDTH]   panels over the head's width
queries  [kv_head, row, group, dim]                    so a run's queries for one kv_head are evenly spaced
"""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.dense import rms_norm
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, INT_BYTES, WIDTH, kernel, round_up
from bentobelt.kernels.cpu.program import RUN_BYTES, run_at, step_at
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, peak, write
from bentobelt.kernels.cpu.tile import Input, Output, Panel, line_bytes, multiply


@kernel
def _padded(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH * WIDTH


@kernel
def _norm_and_rotate(op: Any, source: int, norm_weight: int, position: int, target: int, spare: int) -> None:
    x = floats(source)
    out = floats(target)
    half = op.dim // 2
    if norm_weight:
        rms_norm(x, floats(norm_weight), floats(spare), op.dim, op.eps)
        x = floats(spare)
    if op.rotary:
        turn = floats(op.rotary + position * op.dim * FLOAT_BYTES)  # cosines, then sines
        for i in range(half):
            out[i] = x[i] * turn[i] - x[half + i] * turn[half + i]
        for i in range(half):
            out[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i]
    else:
        for i in range(op.dim):
            out[i] = x[i]


@kernel
def store(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a row. Its queries and keys are normed and rotated. Queries go to `out`, the rest to the cache."""
    step = step_at(op.step)
    kind = op.kind
    dim = op.dim
    group = op.heads // op.kv_heads
    head_bytes = dim * FLOAT_BYTES
    spare = scratch + head_bytes
    for row in range(first, last):
        row_queries = op.x + row * op.x_stride
        row_keys = row_queries + op.heads * head_bytes
        row_values = row_keys + op.kv_heads * head_bytes
        position = np.int64(ints(step.positions)[row])
        block, token = divmod(ints(step.slots)[row], WIDTH)
        for head in range(op.heads):
            place = (head // group * step.row_count + row) * group + head % group
            target = op.out + place * head_bytes
            _norm_and_rotate(op, row_queries + head * head_bytes, op.query_norm_weight, position, target, spare)
        for head in range(op.kv_heads):
            _norm_and_rotate(op, row_keys + head * head_bytes, op.key_norm_weight, position, scratch, spare)
            key = floats(scratch)
            value = floats(row_values + head * head_bytes)
            offset = (block * op.kv_heads + head) * _padded(dim) * line_bytes(kind)
            keys = op.keys + offset
            values = op.values + offset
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
    scores = floats(address)
    start = low // WIDTH * WIDTH
    seen = floats(address + start * FLOAT_BYTES)
    count = _padded(high) - start
    for i in range(start, low):
        scores[i] = -np.inf
    for i in range(high, _padded(high)):
        scores[i] = -np.inf
    top = peak(seen, count)
    total = f32(0)
    for i in range(count):
        seen[i] = exp((seen[i] - top) * scale)
        total += seen[i]
    for i in range(start):
        scores[i] = 0
    for i in range(_padded(high), end):
        scores[i] = 0
    return total


@kernel
def _first_visible(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


@kernel
def _scores_stride(positions: int) -> Any:
    """An odd number of cache lines, where the tile's width allows, keeps a tile's rows in different cache sets."""
    return ((_padded(positions) | CACHE_LINE_FLOATS) + 2 * WIDTH) * FLOAT_BYTES


def scratch_floats(queries: int, dim: int, context: int) -> int:
    """What `attend` needs for this many queries: for each its output, its total, its scores, and their padding."""
    return queries * (round_up(dim, WIDTH) + round_up(context, WIDTH) + 4 * WIDTH + CACHE_LINE_FLOATS)


@kernel
def attend(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is one run and one kv_head. Scores sum in order of dim, and outputs in order of position.

    Positions that a row must not see have weight zero, which leaves its sums as they would be alone.
    """
    step = step_at(op.step)
    dim = op.dim
    group = op.heads // op.kv_heads
    query_stride = dim * FLOAT_BYTES
    mixed_stride = _padded(dim) * FLOAT_BYTES
    line = line_bytes(op.kind)
    head_bytes = _padded(dim) * line
    block_bytes = op.kv_heads * head_bytes
    for task in range(first, last):
        kv_head, index = divmod(task, step.run_count)
        run = run_at(step.runs + index * RUN_BYTES)
        count = run.rows * group  # of queries
        queries = Input(op.x + (kv_head * step.row_count + run.first_row) * group * query_stride, query_stride)

        # Blocks before the window are skipped, and positions count from the first block that is not.
        skipped = _first_visible(np.int64(run.position), op.window) // WIDTH
        table = step.tables + (run.table_start + skipped) * INT_BYTES
        position = run.position - skipped * WIDTH
        end = position + run.rows

        # Scratch holds every query's weighted sum of values, then their weights' totals, then their scores.
        mixed = scratch
        totals = floats(scratch + count * mixed_stride)
        scores = scratch + _padded(count * (_padded(dim) + 1)) * FLOAT_BYTES
        scores_stride = _scores_stride(end)

        for block in range(_padded(end) // WIDTH):
            keys = Panel(
                address=op.keys + kv_head * head_bytes,
                depth=dim,
                table=table + block * INT_BYTES,
                piece_stride=block_bytes,
                piece_depth=dim,
                ahead=0,
            )
            block_scores = Output(scores + block * WIDTH * FLOAT_BYTES, scores_stride, add=0)
            multiply(op.kind, count, queries, keys, block_scores)

        for query in range(count):
            own = position + query // group
            low = _first_visible(own, op.window)
            totals[query] = _softmax(scores + query * scores_stride, low, own + 1, end, f32(1) / np.sqrt(f32(dim)))

        for column in range(0, dim, WIDTH):
            values = Panel(
                address=op.values + kv_head * head_bytes + column * line,
                depth=end,
                table=table,
                piece_stride=block_bytes,
                piece_depth=WIDTH,
                ahead=0,
            )
            mixed_columns = Output(mixed + column * FLOAT_BYTES, mixed_stride, add=0)
            multiply(op.kind, count, Input(scores, scores_stride), values, mixed_columns)

        for query in range(count):
            row = run.first_row + query // group
            head = kv_head * group + query % group
            out = floats(op.out + row * op.out_stride + head * query_stride)
            sums = floats(mixed + query * mixed_stride)
            share = f32(1) / totals[query]
            for i in range(dim):
                out[i] = sums[i] * share
