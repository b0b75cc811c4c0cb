"""An encoder's attention. Nothing that one text gets from it depends on another text."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu import softmax
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, INT_BYTES, TALL, WIDTH, kernel, round_up
from bentobelt.kernels.cpu.lines import LINE_BYTES, copy_scaled, transpose
from bentobelt.kernels.cpu.records import RUN_BYTES, SOFTMAX_STATE_BYTES, run_at, softmax_state_at, step_at
from bentobelt.kernels.cpu.scalars import f32, floats, ints
from bentobelt.kernels.cpu.storing import padded
from bentobelt.kernels.cpu.tile import REPLACE, Input, Output, multiply, whole_panel

QUERIES = 2 * TALL  # that attend together


def scratch_floats(length: int, dim: int) -> int:
    """What `attend_within` needs for a text: its keys and values, and some queries' scores, sums and states."""
    length = round_up(length, WIDTH)
    dim = round_up(dim, WIDTH)
    return 2 * length * dim + QUERIES * (length + dim + 4 * WIDTH + CACHE_LINE_FLOATS)


@kernel
def _lay_out_keys(op: Any, source: int, length: int, keys: int) -> None:
    """As a panel [dim, WIDTH] for each WIDTH positions. What follows the last gives scores that nothing reads."""
    whole = op.dim // WIDTH * WIDTH
    for first in range(0, length, WIDTH):
        rows = source + first * op.new_keys_stride
        panel = keys + first * op.dim * FLOAT_BYTES
        count = min(WIDTH, length - first)
        for i in range(0, whole, WIDTH):
            transpose(op.kind, rows + i * FLOAT_BYTES, op.new_keys_stride, count, panel + i * LINE_BYTES)
        for row in range(count):
            for i in range(whole, op.dim):
                floats(panel)[i * WIDTH + row] = floats(rows + row * op.new_keys_stride)[i]


@kernel
def _lay_out_values(op: Any, source: int, length: int, values: int) -> None:
    """As a panel [length, WIDTH] for each WIDTH dims."""
    for start in range(0, op.dim, WIDTH):
        for position in range(length):
            value = source + position * op.new_values_stride + start * FLOAT_BYTES
            line = values + (start // WIDTH * length + position) * LINE_BYTES
            copy_scaled(value, min(WIDTH, op.dim - start), f32(1), line)


@kernel
def _add_bias_with_holes(op: Any, head: int, run: Any, row: int, address: int) -> None:
    """By the rows' positions, which a mask has left out of order."""
    scores = floats(address)
    positions = step_at(op.step).positions
    of_keys = ints(positions + run.table_start * INT_BYTES)
    bias = floats(op.position_bias + head * (2 * op.reach + 1) * FLOAT_BYTES)
    shift = op.reach - ints(positions)[row]
    for i in range(run.position):
        scores[i] += bias[min(max(of_keys[i] + shift, 0), 2 * op.reach)] / op.scale


@kernel
def _visible(op: Any, index: int, length: int) -> Any:
    """From which of a text's rows to which the one of this index sees."""
    high = index + 1 if op.is_causal else index + op.window if op.window else length
    return max(0, index + 1 - op.window) if op.window else 0, min(high, length)


@kernel
def _attend_for_head(op: Any, run: Any, head: int, keys: int, values: int, scratch: int) -> None:
    length = np.int64(run.position)
    head_bytes = op.dim * FLOAT_BYTES
    sums = Output(scratch, padded(op.dim) * FLOAT_BYTES, REPLACE)
    states = sums.address + QUERIES * sums.stride
    scores = Input(states + padded(QUERIES) * SOFTMAX_STATE_BYTES, softmax.scores_stride(length))
    last_position = ints(step_at(op.step).positions + run.table_start * INT_BYTES)[length - 1]

    for first in range(run.first_row, run.first_row + run.rows, QUERIES):
        count = min(QUERIES, run.first_row + run.rows - first)
        index = first - run.table_start  # in its text
        start = _visible(op, index, length)[0] // WIDTH * WIDTH
        stop = _visible(op, index + count - 1, length)[1]
        queries = Input(op.x + first * op.x_stride + head * head_bytes, op.x_stride)
        for position in range(start, stop, WIDTH):
            panel = whole_panel(op, keys + position * head_bytes, op.dim, ahead=op.dim * LINE_BYTES)
            out = Output(scores.address + (position - start) * FLOAT_BYTES, scores.stride, REPLACE)
            multiply(op.tile, op.kind, count, queries, panel, out)
        for query in range(count):
            own = scores.address + query * scores.stride
            low, high = _visible(op, index + query, length)
            if op.position_bias and (last_position >= length or index + query >= length):
                _add_bias_with_holes(op, head, run, first + query, own)
            elif op.position_bias:
                softmax.add_position_bias(op, head, own, low - start, high - start, index + query - start)
            state = softmax_state_at(states + query * SOFTMAX_STATE_BYTES)
            softmax.begin(state)
            softmax.weigh(op, state, own, low - start, high - start, stop - start)
        for block in range(padded(op.dim) // WIDTH):
            panel = whole_panel(op, values + (block * length + start) * LINE_BYTES, stop - start, ahead=0)
            multiply(
                op.tile, op.kind, count, scores, panel, Output(sums.address + block * LINE_BYTES, sums.stride, REPLACE)
            )
        for query in range(count):
            result = op.out + (first + query) * op.out_stride + head * head_bytes
            factor = softmax.inverse_total(op, softmax_state_at(states + query * SOFTMAX_STATE_BYTES), head)
            copy_scaled(sums.address + query * sums.stride, op.dim, factor, result)


@kernel
def _attend_to_nothing(op: Any, run: Any, head: int) -> None:
    for row in range(run.first_row, run.first_row + run.rows):
        result = floats(op.out + row * op.out_stride + head * op.dim * FLOAT_BYTES)
        for i in range(op.dim):
            result[i] = 0


@kernel
def attend_within(op: Any, first: int, last: int, scratch: int) -> None:
    """A run is some rows of a text. That starts at the row `table_start`, and its first `position` rows are seen.

    x is the queries. A task is a run and a kv_head. Scores sum in order of dim, and outputs in order of position.
    """
    runs = step_at(op.step).runs
    group = op.heads // op.kv_heads
    for task in range(first, last):
        index, kv_head = divmod(task, op.kv_heads)
        run = run_at(runs + index * RUN_BYTES)
        length = np.int64(run.position)
        column = kv_head * op.dim * FLOAT_BYTES
        panel_bytes = padded(length) * padded(op.dim) * FLOAT_BYTES
        values = scratch + panel_bytes
        _lay_out_keys(op, op.new_keys + run.table_start * op.new_keys_stride + column, length, scratch)
        _lay_out_values(op, op.new_values + run.table_start * op.new_values_stride + column, length, values)
        for head in range(kv_head * group, (kv_head + 1) * group):
            if length:
                _attend_for_head(op, run, head, scratch, values, values + panel_bytes)
            else:
                _attend_to_nothing(op, run, head)
