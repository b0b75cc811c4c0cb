"""Paged attention on the tile, over the layouts that `storing` describes."""

from typing import Any, NamedTuple

import numpy as np

from bentobelt.kernels.cpu import lines
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, INT_BYTES, WIDTH, kernel, round_up
from bentobelt.kernels.cpu.records import PREFIX_GROUP_BYTES, RUN_BYTES, prefix_group_at, run_at, step_at
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, tanh
from bentobelt.kernels.cpu.storing import SCALES_BYTES, block_head_bytes, padded
from bentobelt.kernels.cpu.tile import INT8, REPLACE, RESUME, Input, Output, Panel, line_bytes, multiply, whole_panel

MAX_GROUP = 32  # heads of queries in one task, whose scores are all held at once
TRANSPOSED_POSITIONS = 8 * WIDTH  # of a latent cache, whose keys are turned into a panel of values at once
TRANSPOSED_FLOATS = TRANSPOSED_POSITIONS * WIDTH


class Blocks(NamedTuple):
    """One kv_head's keys, or its values, in a sequence's blocks."""

    address: int  # in block 0 of the cache
    table: int  # the address of the sequence's block numbers
    stride: int  # from one block of the cache to the next
    size: int  # in each block


class Heads(NamedTuple):
    """Those of a task: `size` heads of queries from `first` on, which all read one kv_head."""

    kv_head: int
    first: int
    size: int


@kernel
def heads_per_task(op: Any) -> Any:
    """All that share a kv_head, so that it is read once, unless a step of few streams would leave threads idle."""
    group = op.heads // op.kv_heads
    all_heads = step_at(op.step).prefix_group_count * op.heads
    count = min(group, MAX_GROUP)
    while count > 1 and (group % count or all_heads < count * op.threads):
        count -= 1
    return count


@kernel
def _first_visible(op: Any, position: int) -> int:
    first = 0
    if op.window:
        first = max(first, position + 1 - op.window)
    if op.chunk_size:
        first = max(first, position - position % op.chunk_size)
    return first


@kernel
def _end(op: Any, run: Any) -> Any:
    """Of the positions that a run sees."""
    return _until(op, run, run.rows - 1)


@kernel
def _until(op: Any, run: Any, row: int) -> Any:
    """Of those that this row of it sees."""
    step = step_at(op.step)
    if op.sees_whole_images and step.image_row_count:
        return np.int64(ints(step.sees_until)[run.first_row + row])
    return run.position + 1 + (0 if op.is_cross else row)


@kernel
def add_position_bias(op: Any, head: int, address: int, low: int, high: int, own: int) -> None:
    """To scores[low:high], which are yet to be scaled, of the query whose own score has the index `own`."""
    bias = floats(op.position_bias + head * (2 * op.reach + 1) * FLOAT_BYTES)
    scores = floats(address + low * FLOAT_BYTES)
    inverse = f32(1) / op.scale
    for i in range(high - low):
        scores[i] += bias[min(max(low + i - own + op.reach, 0), 2 * op.reach)] * inverse


@kernel
def _apply_scales(address: int, blocks: Blocks, low: int, high: int) -> None:
    """Multiply scores[low:high] by their tokens' scales. Any other token's could be stale, and so NaN."""
    for index in range(low // WIDTH, padded(high) // WIDTH):
        start = max(low, index * WIDTH)
        head = blocks.address + ints(blocks.table)[index] * blocks.stride
        scales = floats(head + blocks.size - SCALES_BYTES + start % WIDTH * FLOAT_BYTES)
        scores = floats(address + start * FLOAT_BYTES)
        for i in range(min(high, (index + 1) * WIDTH) - start):
            scores[i] *= scales[i]


@kernel
def softmax(op: Any, head: int, address: int, low: int, high: int, end: int) -> Any:
    """Turn scores[low:high] into weights, zero the rest of [0:end], and return their sum with the head's sink.

    The loops start and end on block edges, so their order depends on `low` and `high` alone.
    """
    scores = floats(address)
    start = low // WIDTH * WIDTH
    seen = floats(address + start * FLOAT_BYTES)
    count = padded(high) - start
    scale = op.scale
    if op.softcap:
        to_cap = scale / op.softcap
        for i in range(count):
            seen[i] = tanh(seen[i] * to_cap)
        scale = op.softcap
    first = address + start * FLOAT_BYTES
    stop = first + count * FLOAT_BYTES
    lines.hide_outside(first, low - start, WIDTH)
    lines.hide_outside(stop - lines.LINE_BYTES, 0, high + WIDTH - padded(high))
    top = lines.largest(first, stop)
    total = lines.exponentiate(first, stop, top, scale)
    for i in range(start):
        scores[i] = 0
    for i in range(padded(high), end):
        scores[i] = 0
    if op.sinks:
        total += exp(floats(op.sinks)[head] - top * scale)
    return total


@kernel
def scores_stride(positions: int) -> Any:
    """An odd number of cache lines, where the tile's width allows, keeps a tile's rows in different cache sets."""
    return ((padded(positions) | CACHE_LINE_FLOATS) + 2 * WIDTH) * FLOAT_BYTES


def scratch_floats(queries: int, dim: int, context: int) -> int:
    """What `attend` needs for this many queries: for each itself, its output, its total, its scores, and padding."""
    return TRANSPOSED_FLOATS + queries * (
        2 * round_up(dim, WIDTH) + round_up(context, WIDTH) + 5 * WIDTH + CACHE_LINE_FLOATS
    )


class Work(NamedTuple):
    """Where a task keeps what it has of some queries, one after another. Scores count from position `origin`."""

    queries: int
    mixed: int  # their weighted sums of values
    totals: int  # of their weights
    scores: int
    scores_stride: int
    origin: int
    transposed: int


@kernel
def _work_from(op: Any, work: Work, query: int) -> Work:
    return Work(
        work.queries + query * op.dim * FLOAT_BYTES,
        work.mixed + query * padded(op.value_dim) * FLOAT_BYTES,
        work.totals + query * FLOAT_BYTES,
        work.scores + query * work.scores_stride,
        work.scores_stride,
        work.origin,
        work.transposed,
    )


@kernel
def _blocks(op: Any, cache: int, line_count: int, kv_head: int, table: int) -> Blocks:
    size = block_head_bytes(op.kind, line_count)
    return Blocks(cache + kv_head * size, table, op.page_bytes, size)


@kernel
def _score(op: Any, count: int, work: Work, kv_head: int, table: int, start: int, stop: int) -> None:
    """For the positions from `start`, which is a block's first, up to `stop`."""
    keys = _blocks(op, op.keys, op.dim, kv_head, table)
    queries = Input(work.queries, op.dim * FLOAT_BYTES)
    for block in range(start // WIDTH, padded(stop) // WIDTH):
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
    if op.is_latent:
        _mix_latent(op, count, work, table, start, stop)
        return
    value_lines = padded(op.value_dim)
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
def _mix_latent(op: Any, count: int, work: Work, table: int, start: int, stop: int) -> None:
    """The values are the keys' first dims. All heads share them, so turning them costs little beside the products."""
    line = line_bytes(op.kind)
    for first in range(start, stop, TRANSPOSED_POSITIONS):
        depth = min(TRANSPOSED_POSITIONS, stop - first)
        weights = Input(work.scores + (first - work.origin) * FLOAT_BYTES, work.scores_stride)
        mode = RESUME if first > work.origin else REPLACE
        for column in range(0, op.value_dim, WIDTH):
            for offset in range(0, depth, WIDTH):
                keys = op.keys + ints(table)[(first + offset) // WIDTH] * op.page_bytes + column * line
                lines.transpose(line // WIDTH, keys, line, np.int64(WIDTH), work.transposed + offset * line)
            out = Output(work.mixed + column * FLOAT_BYTES, padded(op.value_dim) * FLOAT_BYTES, mode)
            multiply(op.kind, count, weights, whole_panel(op, work.transposed, depth, ahead=0), out)


@kernel
def _weigh(op: Any, run: Any, work: Work, heads: Heads, table: int) -> None:
    """Turn a run's scores into weights."""
    kv_head, first_head, group = heads
    table += work.origin // WIDTH * INT_BYTES
    keys = _blocks(op, op.keys, op.dim, kv_head, table)
    values = keys if op.is_latent else _blocks(op, op.values, padded(op.value_dim), kv_head, table)
    end = _end(op, run) - work.origin
    for query in range(run.rows * group):
        scores = work.scores + query * work.scores_stride
        position = run.position + (0 if op.is_cross else query // group)
        low = _first_visible(op, position) - work.origin
        high = _until(op, run, query // group) - work.origin
        if op.kind == INT8:
            _apply_scales(scores, keys, low, high)
        if op.position_bias:
            add_position_bias(op, first_head + query % group, scores, low, high, high - 1)
        floats(work.totals)[query] = softmax(op, first_head + query % group, scores, low, high, end)
        if op.kind == INT8:
            _apply_scales(scores, values, low, high)


@kernel
def _write_out(op: Any, run: Any, work: Work, heads: Heads) -> None:
    _, first_head, group = heads
    for query in range(run.rows * group):
        row = run.first_row + query // group
        head = first_head + query % group
        out = op.out + row * op.out_stride + head * op.value_dim * FLOAT_BYTES
        sums = work.mixed + query * padded(op.value_dim) * FLOAT_BYTES
        lines.copy_scaled(sums, op.value_dim, f32(1) / floats(work.totals)[query], out)


@kernel
def _gather(op: Any, runs: int, run_count: int, heads: Heads, scratch: int) -> Any:
    """Lays the scratch out, and copies the runs' queries into it. Returns how many they are, and the Work."""
    step = step_at(op.step)
    kv_head, first_head, group = heads
    whole_group = op.heads // op.kv_heads
    queries = scratch + TRANSPOSED_FLOATS * FLOAT_BYTES
    count = 0
    end = 0
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        for row in range(run.first_row, run.first_row + run.rows):
            place = (kv_head * step.row_count + row) * whole_group + first_head % whole_group
            source = floats(op.x + place * op.dim * FLOAT_BYTES)
            target = floats(queries + count * op.dim * FLOAT_BYTES)
            for i in range(group * op.dim):
                target[i] = source[i]
            count += group
        end = max(end, _end(op, run))
    origin = _first_visible(op, np.int64(run_at(runs).position)) // WIDTH * WIDTH  # no row sees an earlier block
    mixed = queries + padded(count * op.dim) * FLOAT_BYTES
    totals = mixed + count * padded(op.value_dim) * FLOAT_BYTES
    scores = totals + padded(count) * FLOAT_BYTES
    return count, Work(queries, mixed, totals, scores, scores_stride(end - origin), origin, scratch)


@kernel
def _attend_together(op: Any, runs: int, run_count: int, shared: int, heads: Heads, scratch: int) -> None:
    """The runs have the same keys and values before position `shared`, and all see those from position 0 on."""
    tables = step_at(op.step).tables
    kv_head, _, group = heads
    count, work = _gather(op, runs, run_count, heads, scratch)
    own_start = max(shared, work.origin)
    shared_table = tables + run_at(runs).table_start * INT_BYTES

    _score(op, count, work, kv_head, shared_table, work.origin, shared)
    own = work
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        table = tables + run.table_start * INT_BYTES
        _score(op, run.rows * group, own, kv_head, table, own_start, _end(op, run))
        _weigh(op, run, own, heads, table)
        own = _work_from(op, own, run.rows * group)

    if shared:
        _mix(op, count, work, kv_head, shared_table, work.origin, shared)
    own = work
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        table = tables + run.table_start * INT_BYTES
        _mix(op, run.rows * group, own, kv_head, table, own_start, _end(op, run))
        _write_out(op, run, own, heads)
        own = _work_from(op, own, run.rows * group)


@kernel
def _sees_first_block(op: Any, runs: int, run_count: int) -> bool:
    latest = 0
    for index in range(run_count):
        latest = max(latest, run_at(runs + index * RUN_BYTES).position)
    return bool(_first_visible(op, np.int64(latest)) < WIDTH)


@kernel
def attend(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is one prefix group and its `Heads`. Scores sum in order of dim, and outputs in order of position.

    Positions that a row must not see have weight zero, which leaves its sums as they would be alone. So does taking
    the shared positions for all of a prefix group's rows at once, since each row's sums then go on where they stopped.
    """
    step = step_at(op.step)
    count = heads_per_task(op)
    for task in range(first, last):
        share, index = divmod(task, step.prefix_group_count)
        heads = Heads(share * count // (op.heads // op.kv_heads), share * count, count)
        prefix_group = prefix_group_at(step.prefix_groups + index * PREFIX_GROUP_BYTES)
        runs = step.runs + (op.table * step.run_count + prefix_group.first_run) * RUN_BYTES
        together = np.int64(prefix_group.runs)
        shared = np.int64(prefix_group.shared_blocks * WIDTH)
        if op.is_cross or not _sees_first_block(op, runs, together):  # a window may have moved on
            together = np.int64(1)
            shared = np.int64(0)
        for member in range(0, prefix_group.runs, together):
            _attend_together(op, runs + member * RUN_BYTES, together, shared, heads, scratch)
