"""The operations that treat each row alone. Each takes the op and a range of its tasks."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.calls import LookupArguments, call
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.records import BY_PREVIOUS_ROWS, step_at
from bentobelt.kernels.cpu.rounding import fold
from bentobelt.kernels.cpu.scalars import f32, floats, ints, read, shorts, tanh
from bentobelt.kernels.cpu.tile import PAIRS, SCALED


@kernel
def embed(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a row. The table is read from its panels, so a tied head needs no second copy."""
    tokens = ints(step_at(op.step).tokens)
    for row in range(first, last):
        index, column = divmod(tokens[row], WIDTH)
        panel = op.weights + index * op.panel_bytes
        out = floats(op.out + row * op.out_stride)
        if op.tile_rows:
            column_scales = panel + op.panel_bytes - WIDTH * FLOAT_BYTES
            call(op.tile, LookupArguments(panel, op.blocks, op.steps, op.chunks, column_scales, column, scratch))
            fold(op, scratch, out)
        else:
            _read_column(op, panel, column, out)
        for i in range(op.width):
            out[i] *= op.scale


@kernel
def _read_column(op: Any, panel: int, column: int, out: Any) -> None:
    per_entry = 2 if op.kind in (PAIRS, SCALED) else 1
    for i in range(op.width):
        index = (i // per_entry * WIDTH + column) * per_entry + i % per_entry
        if op.kind == SCALED:
            scale = floats(panel)[op.depth * WIDTH + column]
            out[i] = shorts(panel)[index] * scale
        else:
            out[i] = read(op.kind, panel, index)


@kernel
def copy(op: Any, first: int, last: int) -> None:
    """A task is a row, which may come from where a list of the step's says, or from a table of positions."""
    step = step_at(op.step)
    for row in range(first, last):
        gathered = step.previous_rows if op.gathers == BY_PREVIOUS_ROWS else step.selected_rows
        source = ints(gathered)[row] if op.gathers else row
        if op.position_count:
            source = min(ints(step.positions)[row], op.position_count - 1)
        x = floats(op.x + source * op.x_stride)
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] = x[i]


@kernel
def insert_images(op: Any, first: int, last: int) -> None:
    """In place. A task is one of the step's rows of images."""
    step = step_at(op.step)
    for index in range(first, last):
        features = floats(step.image_features + index * step.image_features_stride + op.column * FLOAT_BYTES)
        out = floats(op.out + ints(step.image_rows)[index] * op.out_stride)
        for i in range(op.width):
            out[i] = features[i] + (out[i] if op.add else f32(0))


@kernel
def rms_norm(x: Any, norm_weight: Any, out: Any, count: int, eps: float) -> None:
    total = f32(0)
    for i in range(count):
        total += x[i] * x[i]
    inverse_rms = f32(1) / np.sqrt(total / f32(count) + eps)
    for i in range(count):
        out[i] = x[i] * inverse_rms * norm_weight[i]


@kernel
def norm(op: Any, first: int, last: int) -> None:
    """A task is a row, of which each `dim` columns are normed apart."""
    for row in range(first, last):
        for start in range(0, op.width * FLOAT_BYTES, op.dim * FLOAT_BYTES):
            x = floats(op.x + row * op.x_stride + start)
            rms_norm(x, floats(op.weights), floats(op.out + row * op.out_stride + start), op.dim, op.eps)


@kernel
def layer_norm(op: Any, first: int, last: int) -> None:
    """A task is a row."""
    weights = floats(op.weights)
    bias = floats(op.bias)
    for row in range(first, last):
        x = floats(op.x + row * op.x_stride)
        out = floats(op.out + row * op.out_stride)
        total = f32(0)
        for i in range(op.width):
            total += x[i]
        mean = total / f32(op.width)
        squares = f32(0)
        for i in range(op.width):
            out[i] = x[i] - mean
            squares += out[i] * out[i]
        inverse = f32(1) / np.sqrt(squares / f32(op.width) + op.eps)
        for i in range(op.width):
            out[i] = out[i] * inverse * weights[i] + bias[i]


@kernel
def multiply_rows(op: Any, first: int, last: int) -> None:
    """Element by element, or by one number if x is `dim` 1 wide. A task is a row."""
    for row in range(first, last):
        x = floats(op.x + row * op.x_stride)
        out = floats(op.out + row * op.out_stride)
        if op.dim == 1:
            factor = x[0]
            for i in range(op.width):
                out[i] *= factor
        else:
            for i in range(op.width):
                out[i] *= x[i]


@kernel
def add(op: Any, first: int, last: int) -> None:
    """A task is a row."""
    for row in range(first, last):
        x = floats(op.x + row * op.x_stride)
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] += x[i] * op.scale


@kernel
def softcap(op: Any, first: int, last: int) -> None:
    """A task is a row, which is capped in place."""
    cap = op.softcap
    for row in range(first, last):
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] = cap * tanh(out[i] / cap)


@kernel
def clamp(op: Any, first: int, last: int) -> None:
    """A task is a row, which is clamped in place. NaN stays NaN."""
    low, high, shift = op.low, op.high, op.shift
    for row in range(first, last):
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] = (low if out[i] < low else high if out[i] > high else out[i]) + shift


@kernel
def join(op: Any, first: int, last: int) -> None:
    """A task is a row. x has heads of `dim`, and y of `value_dim`."""
    for row in range(first, last):
        for head in range(op.heads):
            x = floats(op.x + row * op.x_stride + head * op.dim * FLOAT_BYTES)
            y = floats(op.y + row * op.y_stride + head * op.value_dim * FLOAT_BYTES)
            out = op.out + row * op.out_stride + head * (op.dim + op.value_dim) * FLOAT_BYTES
            for i in range(op.dim):
                floats(out)[i] = x[i]
            for i in range(op.value_dim):
                floats(out + op.dim * FLOAT_BYTES)[i] = y[i]
