"""Paged attention on the tile, over the layouts that `storing` describes.

Positions are taken in tiles, whose edges are at multiples of POSITIONS. With a cache of integers, a query and its
weights for one such tile are rounded to int16, so that both products are exact sums.
"""

from typing import Any, NamedTuple

import numpy as np

from bentobelt.kernels.cpu import lines, softmax
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, INT_BYTES, WIDTH, kernel, round_up
from bentobelt.kernels.cpu.records import (
    PREFIX_GROUP_BYTES,
    RUN_BYTES,
    SOFTMAX_STATE_BYTES,
    prefix_group_at,
    run_at,
    softmax_state_at,
    step_at,
)
from bentobelt.kernels.cpu.rounding import MAX_ENTRY, quantize
from bentobelt.kernels.cpu.scalars import f32, floats, ints
from bentobelt.kernels.cpu.storing import MAX_VALUE, SCALES_BYTES, block_head_bytes, depth_of, padded
from bentobelt.kernels.cpu.tile import FLOAT32, REPLACE, RESUME, Input, Output, Panel, line_bytes, multiply, whole_panel

ZERO: Any = np.int64(0)  # for a literal, Numba would compile all that gets it a second time
POSITIONS = 512
MAX_WEIGHTS = (2**31 - 1) // MAX_VALUE - POSITIONS  # their sum in a tile, before each is rounded
MAX_GROUP = 32  # heads of queries in one task
TRANSPOSED_POSITIONS = 8 * WIDTH  # of a latent cache, whose keys are turned into a panel of values at once
# A task's scratch starts with the scales of a tile's keys, those of its values, and any transposed keys.
VALUE_SCALES = POSITIONS * FLOAT_BYTES
TRANSPOSED = 2 * POSITIONS * FLOAT_BYTES
COMMON_BYTES = TRANSPOSED + TRANSPOSED_POSITIONS * WIDTH * FLOAT_BYTES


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


def scratch_floats(queries: int, dim: int) -> int:
    """What `attend` needs for this many queries: for each itself, two sums of values, its scores, and padding."""
    return COMMON_BYTES // FLOAT_BYTES + queries * (
        3 * round_up(dim, WIDTH) + POSITIONS + 4 * WIDTH + CACHE_LINE_FLOATS
    )


class Work(NamedTuple):
    """Where a task keeps what it has of some queries, one after another."""

    queries: int
    states: int  # of their softmax
    mixed: int  # their weighted sums of values, over the tiles so far
    sums: int  # the same, over this tile
    scores: int  # in this tile, from the position `start` on. Their weights take their place
    start: int
    common: int  # the scratch


@kernel
def _work_from(op: Any, work: Work, query: int, start: int) -> Work:
    sums = query * padded(op.value_dim) * FLOAT_BYTES
    return Work(
        work.queries + query * depth_of(op.kind, op.dim) * FLOAT_BYTES,
        work.states + query * SOFTMAX_STATE_BYTES,
        work.mixed + sums,
        work.sums + sums,
        work.scores + query * softmax.scores_stride(np.int64(POSITIONS)),
        start,
        work.common,
    )


@kernel
def _blocks(op: Any, cache: int, dim: int, kv_head: int, table: int) -> Blocks:
    size = block_head_bytes(op.kind, dim)
    return Blocks(cache + kv_head * size, table, op.page_bytes, size)


@kernel
def _score(op: Any, count: int, work: Work, kv_head: int, table: int, start: int, stop: int) -> None:
    """For the positions from `start`, which is a block's first, up to `stop`."""
    keys = _blocks(op, op.keys, op.dim, kv_head, table)
    depth = depth_of(op.kind, op.dim)
    queries = Input(work.queries, depth * FLOAT_BYTES)
    stride = softmax.scores_stride(np.int64(POSITIONS))
    for block in range(start // WIDTH, padded(stop) // WIDTH):
        panel = Panel(
            address=keys.address,
            depth=depth,
            table=keys.table + block * INT_BYTES,
            piece_stride=keys.stride,
            piece_depth=depth,
            ahead=ZERO,
        )
        out = Output(work.scores + (block * WIDTH - work.start) * FLOAT_BYTES, stride, REPLACE)
        multiply(op.tile, op.kind, count, queries, panel, out)


@kernel
def _mix(op: Any, count: int, work: Work, kv_head: int, table: int, start: int, stop: int) -> None:
    """As `_score`. The sums go on from those of the tile's earlier positions.

    A latent's values are its keys' first dims. All heads share them, so turning them costs little beside the products.
    """
    values = _blocks(op, op.values, padded(op.value_dim), kv_head, table)
    line = line_bytes(op.kind)
    block_depth = depth_of(op.kind, np.int64(WIDTH))
    transposed = work.common + TRANSPOSED
    at_once = TRANSPOSED_POSITIONS if op.is_latent else POSITIONS
    for first in range(start, stop, at_once):
        positions = min(at_once, stop - first)
        depth = depth_of(op.kind, positions)
        own_table = table + first // WIDTH * INT_BYTES
        skipped = depth_of(op.kind, first - work.start) * FLOAT_BYTES
        weights = Input(work.scores + skipped, softmax.scores_stride(np.int64(POSITIONS)))
        mode = RESUME if first > work.start else REPLACE
        for column in range(0, op.value_dim, WIDTH):
            offset = depth_of(op.kind, column) * line
            panel = Panel(values.address + offset, depth, own_table, values.stride, block_depth, ahead=ZERO)
            if op.is_latent:
                for block in range(padded(positions) // WIDTH):
                    keys = op.keys + ints(own_table)[block] * op.page_bytes + offset
                    lines.transpose(op.kind, keys, line, np.int64(WIDTH), transposed + block * block_depth * line)
                panel = whole_panel(op, transposed, depth, ahead=ZERO)
            out = Output(work.sums + column * FLOAT_BYTES, padded(op.value_dim) * FLOAT_BYTES, mode)
            multiply(op.tile, op.kind, count, weights, panel, out)


@kernel
def _gather_scales(blocks: Blocks, start: int, stop: int, target: int) -> None:
    for block in range(start // WIDTH, padded(stop) // WIDTH):
        head = blocks.address + ints(blocks.table)[block] * blocks.stride
        lines.copy_line(head + blocks.size - SCALES_BYTES, target)
        target += SCALES_BYTES


@kernel
def _weigh(op: Any, run: Any, work: Work, heads: Heads, table: int, stop: int) -> None:
    """Turn a run's scores for a tile into weights."""
    kv_head, first_head, group = heads
    if op.kind != FLOAT32:
        keys = _blocks(op, op.keys, op.dim, kv_head, table)
        values = keys if op.is_latent else _blocks(op, op.values, padded(op.value_dim), kv_head, table)
        _gather_scales(keys, work.start, stop, work.common)
        _gather_scales(values, work.start, stop, work.common + VALUE_SCALES)
    end = stop - work.start
    for row in range(run.rows):
        low = max(0, _first_visible(op, run.position + (0 if op.is_cross else row)) - work.start)
        until = _until(op, run, row) - work.start
        high = min(until, end)
        for member in range(group):
            own = _work_from(op, work, row * group + member, work.start)
            state = softmax_state_at(own.states)
            state.weight_scale = 1
            if low >= high:
                state.kept = 1
                for i in range(padded(end)):
                    floats(own.scores)[i] = 0
                continue
            scores_end = own.scores + padded(end) * FLOAT_BYTES
            if op.kind != FLOAT32:
                lines.to_floats(own.scores, scores_end, work.common, state.query_scale)
            if op.position_bias:
                softmax.add_position_bias(op, first_head + member, own.scores, low, high, until - 1)
            softmax.weigh(op, state, own.scores, low, high, end)
            if op.kind != FLOAT32:
                scales = work.common + VALUE_SCALES
                state.weight_scale = lines.to_shorts(own.scores, scores_end, scales, f32(MAX_ENTRY), f32(MAX_WEIGHTS))


@kernel
def _add_tile(op: Any, count: int, work: Work) -> None:
    for query in range(count):
        own = _work_from(op, work, query, work.start)
        state = softmax_state_at(own.states)
        for offset in range(0, op.value_dim * FLOAT_BYTES, lines.LINE_BYTES):
            lines.blend_line(own.sums + offset, op.kind != FLOAT32, state.weight_scale, own.mixed + offset, state.kept)


@kernel
def _write_out(op: Any, run: Any, work: Work, heads: Heads) -> None:
    _, first_head, group = heads
    for query in range(run.rows * group):
        own = _work_from(op, work, query, work.start)
        head = first_head + query % group
        out = op.out + (run.first_row + query // group) * op.out_stride + head * op.value_dim * FLOAT_BYTES
        lines.copy_scaled(own.mixed, op.value_dim, softmax.inverse_total(op, softmax_state_at(own.states), head), out)


@kernel
def _lay_out(op: Any, count: int, scratch: int) -> Work:
    queries = scratch + COMMON_BYTES
    states = queries + padded(count * op.dim) * FLOAT_BYTES
    mixed = states + padded(count) * SOFTMAX_STATE_BYTES
    size = count * padded(op.value_dim) * FLOAT_BYTES
    return Work(queries, states, mixed, mixed + size, mixed + 2 * size, ZERO, scratch)


@kernel
def _begin(op: Any, run: Any, work: Work, heads: Heads) -> None:
    """Copies or rounds a run's queries into the scratch."""
    kv_head, first_head, group = heads
    whole_group = op.heads // op.kv_heads
    for query in range(run.rows * group):
        own = _work_from(op, work, query, work.start)
        row = kv_head * step_at(op.step).row_count + run.first_row + query // group
        source = op.x + (row * whole_group + first_head % whole_group + query % group) * op.dim * FLOAT_BYTES
        state = softmax_state_at(own.states)
        softmax.begin(state)
        if op.kind == FLOAT32:
            lines.copy_scaled(source, op.dim, f32(1), own.queries)
        else:
            state.query_scale = quantize(floats(source), op.dim, f32(MAX_ENTRY), own.queries)
    for i in range(run.rows * group * padded(op.value_dim)):
        floats(work.mixed)[i] = 0


@kernel
def _attend_to_tile(op: Any, runs: int, run_count: int, count: int, work: Work, shared: int, heads: Heads) -> None:
    tables = step_at(op.step).tables
    kv_head, _, group = heads
    start = work.start
    edge = (start // POSITIONS + 1) * POSITIONS
    apart = min(max(shared, start), edge)  # from where each run has its own blocks
    shared_table = tables + run_at(runs).table_start * INT_BYTES
    for is_mixing in (False, True):
        if is_mixing:
            _mix(op, count, work, kv_head, shared_table, start, apart)
        else:
            _score(op, count, work, kv_head, shared_table, start, apart)
        own = work
        for index in range(run_count):
            run = run_at(runs + index * RUN_BYTES)
            table = tables + run.table_start * INT_BYTES
            stop = min(_end(op, run), edge)
            if stop > start and is_mixing:
                _mix(op, run.rows * group, own, kv_head, table, apart, stop)
                _add_tile(op, run.rows * group, own)
            elif stop > start:
                _score(op, run.rows * group, own, kv_head, table, apart, stop)
                _weigh(op, run, own, heads, table, stop)
            own = _work_from(op, own, run.rows * group, start)


@kernel
def _attend_together(op: Any, runs: int, run_count: int, shared: int, heads: Heads, scratch: int) -> None:
    """The runs have the same keys and values before position `shared`, and all see those from position 0 on."""
    count = end = ZERO
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        count += run.rows * heads.size
        end = max(end, _end(op, run))
    origin = _first_visible(op, np.int64(run_at(runs).position)) // WIDTH * WIDTH  # no row sees an earlier block
    own = work = _lay_out(op, count, scratch)
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        _begin(op, run, own, heads)
        own = _work_from(op, own, run.rows * heads.size, origin)
    for edge in range(origin // POSITIONS * POSITIONS, end, POSITIONS):
        _attend_to_tile(op, runs, run_count, count, _work_from(op, work, ZERO, max(edge, origin)), shared, heads)
    for index in range(run_count):
        run = run_at(runs + index * RUN_BYTES)
        _write_out(op, run, work, heads)
        work = _work_from(op, work, run.rows * heads.size, origin)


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
            shared = ZERO
        for member in range(0, prefix_group.runs, together):
            _attend_together(op, runs + member * RUN_BYTES, together, shared, heads, scratch)
