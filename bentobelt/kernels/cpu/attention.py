"""Paged attention on the tile. A block is WIDTH tokens.

keys     [block, kv_head, dim, token]                        a panel over tokens
values   [block, kv_head, value_dim / WIDTH, token, WIDTH]   panels over the head's width
queries  [kv_head, row, group, dim]                          so a run's queries for one kv_head are evenly spaced

In an INT8 cache, each head's keys and each head's values in a block end with a float32 scale for each token.
"""

from typing import Any, NamedTuple

import numpy as np

from bentobelt.kernels.cpu.dense import rms_norm
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, HALF_BYTES, INT_BYTES, WIDTH, kernel, round_up
from bentobelt.kernels.cpu.program import COHORT_BYTES, RUN_BYTES, cohort_at, run_at, step_at
from bentobelt.kernels.cpu.scalars import (
    exp,
    f32,
    floats,
    ints,
    longs,
    peak,
    rank,
    shorts,
    signed_bytes,
    tanh,
    unrank,
    write,
)
from bentobelt.kernels.cpu.tile import INT8, REPLACE, RESUME, Input, Output, Panel, line_bytes, multiply

SCALES_BYTES = WIDTH * FLOAT_BYTES  # of a block's tokens, for one head
WORD_BYTES = 8
MAX_INT8 = 127
MIN_SCALE = 1e-30
ROOT_OF_HALF = 0.5**0.5


class Blocks(NamedTuple):
    """One kv_head's keys, or its values, in a sequence's blocks."""

    address: int  # in block 0 of the cache
    table: int  # the address of the sequence's block numbers
    stride: int  # from one block of the cache to the next
    size: int  # in each block


@kernel
def _padded(count: int) -> int:
    return (count + WIDTH - 1) // WIDTH * WIDTH


@kernel
def _head_bytes(kind: int, lines: int) -> Any:
    """What one head's keys, or its values, take in a block."""
    scales = SCALES_BYTES if kind == INT8 else 0
    return lines * line_bytes(kind) + scales


@kernel
def _norm_and_rotate(op: Any, source: int, norm_weight: int, position: int, target: int, spare: int) -> None:
    x = floats(source)
    out = floats(target)
    if norm_weight:
        rms_norm(x, floats(norm_weight), floats(spare), op.dim, op.eps)
        x = floats(spare)
    half = op.rotary_dim // 2 if op.rotary else 0
    turn = floats(op.rotary + position * op.rotary_dim * FLOAT_BYTES)  # cosines, then sines
    for i in range(half):
        out[i] = x[i] * turn[i] - x[half + i] * turn[half + i]
    for i in range(half):
        out[half + i] = x[half + i] * turn[i] + x[i] * turn[half + i]
    for i in range(op.dim - 2 * half):
        out[2 * half + i] = x[2 * half + i]
    if op.kind == INT8:
        _spread(out, op.dim, floats(spare))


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
def _narrow(kind: int, x: Any, count: int, address: int, scale_address: int) -> None:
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
    size = _head_bytes(op.kind, op.dim)
    entry = line_bytes(op.kind) // WIDTH
    head = op.keys + (block * op.kv_heads + kv_head) * size
    _narrow(op.kind, key, op.dim, spare, head + size - SCALES_BYTES + token * FLOAT_BYTES)
    _copy_entries(entry, spare, op.dim, head + token * entry, WIDTH)


@kernel
def _store_value(op: Any, value: Any, slot: int, kv_head: int, spare: int) -> None:
    block, token = divmod(slot, WIDTH)
    size = _head_bytes(op.kind, _padded(op.value_dim))
    line = line_bytes(op.kind)
    head = op.values + (block * op.kv_heads + kv_head) * size
    _narrow(op.kind, value, op.value_dim, spare, head + size - SCALES_BYTES + token * FLOAT_BYTES)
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
        keys = queries + op.heads * head_bytes
        values = keys + op.kv_heads * head_bytes
        position = np.int64(ints(step.positions)[row])
        slot = np.int64(ints(step.slots)[row])
        for head in range(op.heads):
            place = (head // group * step.row_count + row) * group + head % group
            query = op.out + place * head_bytes
            _norm_and_rotate(op, queries + head * head_bytes, op.query_norm_weight, position, query, spare)
        for head in range(op.kv_heads):
            _norm_and_rotate(op, keys + head * head_bytes, op.key_norm_weight, position, key, spare)
            _store_key(op, floats(key), slot, head, spare)
            _store_value(op, floats(values + head * op.value_dim * FLOAT_BYTES), slot, head, spare)


@kernel
def _first_visible(op: Any, position: int) -> int:
    first = 0
    if op.window:
        first = max(first, position + 1 - op.window)
    if op.segment:
        first = max(first, position - position % op.segment)
    return first


@kernel
def _apply_scales(address: int, blocks: Blocks, low: int, high: int) -> None:
    """Multiply scores[low:high] by their tokens' scales. Any other token's could be stale, and so NaN."""
    for index in range(low // WIDTH, _padded(high) // WIDTH):
        start = max(low, index * WIDTH)
        head = blocks.address + ints(blocks.table)[index] * blocks.stride
        scales = floats(head + blocks.size - SCALES_BYTES + start % WIDTH * FLOAT_BYTES)
        scores = floats(address + start * FLOAT_BYTES)
        for i in range(min(high, (index + 1) * WIDTH) - start):
            scores[i] *= scales[i]


@kernel
def _softmax(op: Any, head: int, address: int, low: int, high: int, end: int) -> Any:
    """Turn scores[low:high] into weights, zero the rest of [0:end], and return their sum with the head's sink.

    The loops start and end on block edges, so their order depends on `low` and `high` alone.
    """
    scores = floats(address)
    start = low // WIDTH * WIDTH
    seen = floats(address + start * FLOAT_BYTES)
    count = _padded(high) - start
    scale = op.scale
    if op.softcap:
        to_cap = scale / op.softcap
        for i in range(count):
            seen[i] = tanh(seen[i] * to_cap)
        scale = op.softcap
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
    if op.sinks:
        total += exp(floats(op.sinks)[head] - top * scale)
    return total


@kernel
def _scores_stride(positions: int) -> Any:
    """An odd number of cache lines, where the tile's width allows, keeps a tile's rows in different cache sets."""
    return ((_padded(positions) | CACHE_LINE_FLOATS) + 2 * WIDTH) * FLOAT_BYTES


def scratch_floats(queries: int, dim: int, context: int) -> int:
    """What `attend` needs for this many queries: for each itself, its output, its total, its scores, and padding."""
    return queries * (2 * round_up(dim, WIDTH) + round_up(context, WIDTH) + 5 * WIDTH + CACHE_LINE_FLOATS)


class Work(NamedTuple):
    """Where a task keeps what it has of some queries, one after another. Scores count from position `origin`."""

    queries: int
    mixed: int  # their weighted sums of values
    totals: int  # of their weights
    scores: int
    scores_stride: int
    origin: int


@kernel
def _work_from(op: Any, work: Work, query: int) -> Work:
    return Work(
        work.queries + query * op.dim * FLOAT_BYTES,
        work.mixed + query * _padded(op.value_dim) * FLOAT_BYTES,
        work.totals + query * FLOAT_BYTES,
        work.scores + query * work.scores_stride,
        work.scores_stride,
        work.origin,
    )


@kernel
def _blocks(op: Any, cache: int, lines: int, kv_head: int, table: int) -> Blocks:
    size = _head_bytes(op.kind, lines)
    return Blocks(cache + kv_head * size, table, op.kv_heads * size, size)


@kernel
def _score(op: Any, count: int, work: Work, kv_head: int, table: int, start: int, stop: int) -> None:
    """For the positions from `start`, which is a block's first, up to `stop`."""
    keys = _blocks(op, op.keys, op.dim, kv_head, table)
    queries = Input(work.queries, op.dim * FLOAT_BYTES)
    for block in range(start // WIDTH, _padded(stop) // WIDTH):
        panel = Panel(
            address=keys.address,
            depth=op.dim,
            table=keys.table + block * INT_BYTES,
            piece_stride=keys.stride,
            piece_depth=op.dim,
            ahead=0,
        )
        out = Output(work.scores + (block * WIDTH - work.origin) * FLOAT_BYTES, work.scores_stride, REPLACE)
        multiply(op.kind, count, queries, panel, out)


@kernel
def _mix(op: Any, count: int, work: Work, kv_head: int, table: int, start: int, stop: int) -> None:
    """As `_score`. The sums go on from those of any earlier positions."""
    value_lines = _padded(op.value_dim)
    values = _blocks(op, op.values, value_lines, kv_head, table)
    weights = Input(work.scores + (start - work.origin) * FLOAT_BYTES, work.scores_stride)
    mode = RESUME if start > work.origin else REPLACE
    for column in range(0, op.value_dim, WIDTH):
        panel = Panel(
            address=values.address + column * line_bytes(op.kind),
            depth=stop - start,
            table=values.table + start // WIDTH * INT_BYTES,
            piece_stride=values.stride,
            piece_depth=WIDTH,
            ahead=0,
        )
        out = Output(work.mixed + column * FLOAT_BYTES, value_lines * FLOAT_BYTES, mode)
        multiply(op.kind, count, weights, panel, out)


@kernel
def _weigh(op: Any, run: Any, work: Work, kv_head: int, table: int) -> None:
    """Turn a run's scores into weights."""
    group = op.heads // op.kv_heads
    table += work.origin // WIDTH * INT_BYTES
    keys = _blocks(op, op.keys, op.dim, kv_head, table)
    values = _blocks(op, op.values, _padded(op.value_dim), kv_head, table)
    end = run.position + run.rows - work.origin
    for query in range(run.rows * group):
        scores = work.scores + query * work.scores_stride
        position = run.position + query // group
        low = _first_visible(op, position) - work.origin
        high = position + 1 - work.origin
        if op.kind == INT8:
            _apply_scales(scores, keys, low, high)
        floats(work.totals)[query] = _softmax(op, kv_head * group + query % group, scores, low, high, end)
        if op.kind == INT8:
            _apply_scales(scores, values, low, high)


@kernel
def _write_out(op: Any, run: Any, work: Work, kv_head: int) -> None:
    group = op.heads // op.kv_heads
    for query in range(run.rows * group):
        row = run.first_row + query // group
        head = kv_head * group + query % group
        out = floats(op.out + row * op.out_stride + head * op.value_dim * FLOAT_BYTES)
        sums = floats(work.mixed + query * _padded(op.value_dim) * FLOAT_BYTES)
        share = f32(1) / floats(work.totals)[query]
        for i in range(op.value_dim):
            out[i] = sums[i] * share


@kernel
def _gather(op: Any, runs: int, run_count: int, kv_head: int, scratch: int) -> Any:
    """Lays the scratch out, and copies the runs' queries into it. Returns how many they are, and the Work."""
    step = step_at(op.step)
    group = op.heads // op.kv_heads
    count = 0
    end = 0
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        source = floats(op.x + (kv_head * step.row_count + run.first_row) * group * op.dim * FLOAT_BYTES)
        target = floats(scratch + count * op.dim * FLOAT_BYTES)
        for i in range(run.rows * group * op.dim):
            target[i] = source[i]
        count += run.rows * group
        end = max(end, run.position + run.rows)
    origin = _first_visible(op, np.int64(run_at(runs).position)) // WIDTH * WIDTH  # no row sees an earlier block
    mixed = scratch + _padded(count * op.dim) * FLOAT_BYTES
    totals = mixed + count * _padded(op.value_dim) * FLOAT_BYTES
    scores = totals + _padded(count) * FLOAT_BYTES
    return count, Work(scratch, mixed, totals, scores, _scores_stride(end - origin), origin)


@kernel
def _attend_together(op: Any, runs: int, run_count: int, shared: int, kv_head: int, scratch: int) -> None:
    """The runs have the same keys and values before position `shared`, and all see those from position 0 on."""
    tables = step_at(op.step).tables
    group = op.heads // op.kv_heads
    count, work = _gather(op, runs, run_count, kv_head, scratch)
    own_start = max(shared, work.origin)
    shared_table = tables + run_at(runs).table_start * INT_BYTES

    _score(op, count, work, kv_head, shared_table, work.origin, shared)
    own = work
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        table = tables + run.table_start * INT_BYTES
        _score(op, run.rows * group, own, kv_head, table, own_start, run.position + run.rows)
        _weigh(op, run, own, kv_head, table)
        own = _work_from(op, own, run.rows * group)

    if shared:
        _mix(op, count, work, kv_head, shared_table, work.origin, shared)
    own = work
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        table = tables + run.table_start * INT_BYTES
        _mix(op, run.rows * group, own, kv_head, table, own_start, run.position + run.rows)
        _write_out(op, run, own, kv_head)
        own = _work_from(op, own, run.rows * group)


@kernel
def _sees_first_block(op: Any, runs: int, run_count: int) -> bool:
    latest = 0
    for index in range(run_count):
        latest = max(latest, run_at(runs + index * RUN_BYTES).position)
    return bool(_first_visible(op, np.int64(latest)) < WIDTH)


@kernel
def attend(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is one cohort and one kv_head. Scores sum in order of dim, and outputs in order of position.

    Positions that a row must not see have weight zero, which leaves its sums as they would be alone. So does taking
    the shared positions for all of a cohort's rows at once, since each row's sums then go on where they stopped.
    """
    step = step_at(op.step)
    for task in range(first, last):
        kv_head, index = divmod(task, step.cohort_count)
        cohort = cohort_at(step.cohorts + index * COHORT_BYTES)
        runs = step.runs + cohort.first_run * RUN_BYTES
        together = np.int64(cohort.runs)
        shared = np.int64(cohort.shared_blocks * WIDTH)
        if not _sees_first_block(op, runs, together):  # a window has moved on
            together = np.int64(1)
            shared = np.int64(0)
        for member in range(0, cohort.runs, together):
            _attend_together(op, runs + member * RUN_BYTES, together, shared, kv_head, scratch)
