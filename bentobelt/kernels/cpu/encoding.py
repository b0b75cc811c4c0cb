"""An encoder's attention. Nothing that one text gets from it depends on another text."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.attention import scores_stride, softmax
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, INT_BYTES, TALL, WIDTH, kernel, round_up
from bentobelt.kernels.cpu.records import RUN_BYTES, run_at, step_at
from bentobelt.kernels.cpu.scalars import f32, floats, ints
from bentobelt.kernels.cpu.storing import padded
from bentobelt.kernels.cpu.tile import FLOAT32, REPLACE, Input, Output, multiply, whole_panel

QUERIES = 2 * TALL  # that attend together
LINE_BYTES = WIDTH * FLOAT_BYTES


def scratch_floats(length: int, dim: int) -> int:
    """What `attend_within` needs for a text: its keys and values, and some queries' scores, sums and totals."""
    length = round_up(length, WIDTH)
    dim = round_up(dim, WIDTH)
    return 2 * length * dim + QUERIES * (length + dim + 4 * WIDTH + CACHE_LINE_FLOATS)


@kernel
def _lay_out_keys(op: Any, source: int, length: int, keys: int) -> None:
    """As a panel [dim, WIDTH] for each WIDTH positions. What follows the last gives scores that nothing reads."""
    for position in range(length):
        key = floats(source + position * op.new_keys_stride)
        column = floats(keys + position // WIDTH * op.dim * LINE_BYTES + position % WIDTH * FLOAT_BYTES)
        for i in range(op.dim):
            column[i * WIDTH] = key[i]


@kernel
def _lay_out_values(op: Any, source: int, length: int, values: int) -> None:
    """As a panel [length, WIDTH] for each WIDTH dims."""
    for start in range(0, op.dim, WIDTH):
        for position in range(length):
            value = floats(source + position * op.new_values_stride + start * FLOAT_BYTES)
            line = floats(values + (start // WIDTH * length + position) * LINE_BYTES)
            for i in range(min(WIDTH, op.dim - start)):
                line[i] = value[i]


@kernel
def _add_position_bias(op: Any, head: int, first_row: int, query: int, length: int, address: int) -> None:
    """By the tokens' places in the padded batch, since a mask may leave holes."""
    scores = floats(address)
    places = ints(step_at(op.step).selected_rows + first_row * INT_BYTES)
    start = places[0] - places[0] % op.bias_side  # of the text
    bias = floats(op.position_bias + (head * op.bias_side + places[query] - start) * op.bias_side * FLOAT_BYTES)
    for i in range(length):
        scores[i] += bias[places[i] - start] / op.scale


@kernel
def _attend_to_nothing(op: Any, first_row: int, rows: int, head: int) -> None:
    for row in range(first_row, first_row + rows):
        result = floats(op.out + row * op.out_stride + head * op.dim * FLOAT_BYTES)
        for i in range(op.dim):
            result[i] = 0


@kernel
def _attend_for_head(op: Any, first_row: int, rows: int, length: int, head: int, scratch: int) -> None:
    kind = np.int64(FLOAT32)  # for a constant, Numba would compile `multiply` a second time
    head_bytes = op.dim * FLOAT_BYTES
    queries = op.x + first_row * op.x_stride + head * head_bytes
    panel_bytes = padded(length) * padded(op.dim) * FLOAT_BYTES
    keys = scratch
    values = keys + panel_bytes
    _lay_out_keys(op, op.new_keys + first_row * op.new_keys_stride + head * head_bytes, length, keys)
    _lay_out_values(op, op.new_values + first_row * op.new_values_stride + head * head_bytes, length, values)
    sums = Output(values + panel_bytes, padded(op.dim) * FLOAT_BYTES, REPLACE)
    totals = sums.address + QUERIES * sums.stride
    scores = Input(totals + padded(QUERIES) * FLOAT_BYTES, scores_stride(length))

    for first in range(0, rows, QUERIES):
        count = min(QUERIES, rows - first)
        for block in range(padded(length) // WIDTH):
            panel = whole_panel(op, keys + block * op.dim * LINE_BYTES, op.dim, ahead=0)
            out = Output(scores.address + block * LINE_BYTES, scores.stride, REPLACE)
            multiply(kind, count, Input(queries + first * op.x_stride, op.x_stride), panel, out)
        for query in range(count):
            own = scores.address + query * scores.stride
            if op.position_bias:
                _add_position_bias(op, head, first_row, first + query, length, own)
            floats(totals)[query] = softmax(op, head, own, np.int64(0), length, length)
        for block in range(padded(op.dim) // WIDTH):
            panel = whole_panel(op, values + block * length * LINE_BYTES, length, ahead=0)
            multiply(kind, count, scores, panel, Output(sums.address + block * LINE_BYTES, sums.stride, REPLACE))
        for query in range(count):
            mixed = floats(sums.address + query * sums.stride)
            result = floats(op.out + (first_row + first + query) * op.out_stride + head * head_bytes)
            share = f32(1) / floats(totals)[query]
            for i in range(op.dim):
                result[i] = mixed[i] * share


@kernel
def attend_within(op: Any, first: int, last: int, scratch: int) -> None:
    """Every row of a run sees the first `position` rows of that run. x is the queries.

    A task is a run and a head. Scores sum in order of dim, and outputs in order of position.
    """
    runs = step_at(op.step).runs
    for task in range(first, last):
        index, head = divmod(task, op.heads)
        run = run_at(runs + index * RUN_BYTES)
        if run.position:
            _attend_for_head(op, np.int64(run.first_row), np.int64(run.rows), np.int64(run.position), head, scratch)
        else:
            _attend_to_nothing(op, np.int64(run.first_row), np.int64(run.rows), head)
