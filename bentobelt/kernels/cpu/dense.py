"""The operations that treat each row alone. Each takes the op and a range of its tasks."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, TALL, WIDTH, kernel
from bentobelt.kernels.cpu.program import GATED, step_at
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, rank, read, shorts, to_bfloat16, unrank
from bentobelt.kernels.cpu.tile import PAIRS, SCALED, Input, Output, Panel, multiply, panel_bytes

BAND = 8 * TALL  # rows that stay in the L2 cache while panels stream past them
SCRATCH_FLOATS = 2 * BAND * WIDTH  # what `linear` needs: a band of gates, and one of ups
TILE_ROW_BYTES = WIDTH * FLOAT_BYTES
AHEAD = 384  # bytes to prefetch for each row, when one pass over a panel is all there is
FLOAT_ROWS = 4  # a few rows of floats take as long as this many

# The limits of a row of scaled integers. The length leaves room for rounding 400,000 entries.
MAX_ENTRY = 32_767
MAX_LENGTH = 46_000
MIN_SCALE = 1e-18


@kernel
def embed(op: Any, first: int, last: int) -> None:
    """A task is a row. The table is read from its panels, so a tied head needs no second copy."""
    tokens = ints(step_at(op.step).tokens)
    per_entry = 2 if op.kind in (PAIRS, SCALED) else 1
    for row in range(first, last):
        panel, column = divmod(tokens[row], WIDTH)
        weights = op.weights + panel * panel_bytes(op.kind, op.depth)
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            index = (i // per_entry * WIDTH + column) * per_entry + i % per_entry
            if op.kind == SCALED:
                scale = floats(weights)[op.depth * WIDTH + column]
                out[i] = shorts(weights)[index] * scale
            else:
                out[i] = read(op.kind, weights, index)


@kernel
def gather(op: Any, first: int, last: int) -> None:
    """A task is a row that needs logits."""
    logit_rows = ints(step_at(op.step).logit_rows)
    for row in range(first, last):
        x = floats(op.x + logit_rows[row] * op.x_stride)
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] = x[i]


def row_scale(length: Any, largest: Any) -> Any:
    """The scale for a row with this Euclidean length and largest entry. For weights it takes arrays of them."""
    return np.maximum(np.maximum(length / f32(MAX_LENGTH), largest / f32(MAX_ENTRY)), f32(MIN_SCALE))


_row_scale = kernel(row_scale)


@kernel
def quantize(x: Any, count: int, address: int) -> None:
    """Write x as int16 multiples of a scale, and then the scale, which is NaN or infinite if any of x is.

    The scale keeps the integers' Euclidean length under the root of 2^31. So by Cauchy-Schwarz, the product of
    two such rows fits in int32, and it is exact in any order.
    """
    squares = f32(0)
    top = np.int32(0)
    for i in range(count):
        squares += x[i] * x[i]
        top = max(top, rank(abs(x[i])))  # `peak` would take another pass, and a copy without signs
    zero_or_nan = f32(0) * squares  # NaN unless all of x is finite, whatever a maximum makes of NaN
    scale = _row_scale(np.sqrt(squares), unrank(top)) + zero_or_nan
    inverse = f32(1) / scale
    out = shorts(address)
    for i in range(count):
        out[i] = np.int32(np.rint(x[i] * inverse))
    pairs = (count + 1) // 2
    floats(address)[pairs] = scale


@kernel
def narrow(op: Any, first: int, last: int) -> None:
    """A task is a row, which is made 16 bits wide for a product with PAIRS or SCALED."""
    for row in range(first, last):
        x = floats(op.x + row * op.x_stride)
        out = op.out + row * op.out_stride
        if op.kind == SCALED:
            quantize(x, op.width, out)
        else:
            for i in range(op.width):
                shorts(out)[i] = to_bfloat16(x[i])
        if op.width % 2:  # the tile reads whole pairs, and what the buffer last held could be a NaN
            shorts(out)[op.width] = 0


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
    """A task is a row."""
    for row in range(first, last):
        x = floats(op.x + row * op.x_stride)
        out = floats(op.out + row * op.out_stride)
        rms_norm(x, floats(op.weights), out, op.width, op.eps)


@kernel
def linear_tasks(op: Any, rows: int) -> int:
    bands = (rows + BAND - 1) // BAND
    panels = (op.width + WIDTH - 1) // WIDTH
    return int(bands * panels)


@kernel
def linear(op: Any, rows: int, first: int, last: int, scratch: int) -> None:
    """A task is a band of rows by WIDTH output columns. A gated matrix has its gate and up panels in turn."""
    bands = (rows + BAND - 1) // BAND
    panels = (op.width + WIDTH - 1) // WIDTH
    size = panel_bytes(op.kind, op.depth)
    parts = 2 if op.code == GATED else 1
    any_table = op.step  # a panel is one piece, and with a stride of 0 any readable address will do as its table
    for task in range(first, last):
        band, panel = divmod(task, panels)
        row = rows * band // bands
        count = rows * (band + 1) // bands - row
        x = Input(op.x + row * op.x_stride, op.x_stride)
        out = Output(op.out + row * op.out_stride + panel * TILE_ROW_BYTES, op.out_stride, op.add)
        up = Output(scratch, TILE_ROW_BYTES, add=0)
        ahead = _prefetch_distance(op.kind, count, size)
        for part in range(parts):
            index = panel * parts + part
            address = op.weights + index * size
            weights = Panel(address, op.depth, table=any_table, piece_stride=0, piece_depth=op.depth, ahead=ahead)
            target = out if part == 0 else up
            multiply(op.kind, count, x, weights, target)
            if op.bias:
                _add_bias(target, floats(op.bias + index * TILE_ROW_BYTES), count)
        if op.code == GATED:
            _swiglu(out, scratch, count)


@kernel
def _prefetch_distance(kind: int, rows: int, panel_size: int) -> int:
    if rows > TALL:  # several tiles pass over this panel, which is time enough to fetch the next
        return panel_size
    if kind == SCALED:
        return AHEAD * rows
    return AHEAD * FLOAT_ROWS


@kernel
def _add_bias(out: Output, bias: Any, rows: int) -> None:
    for row in range(rows):
        line = floats(out.address + row * out.stride)
        for i in range(WIDTH):
            line[i] += bias[i]


@kernel
def _swiglu(out: Output, scratch: int, rows: int) -> None:
    """out = silu(out) * scratch, by way of one contiguous array, whose length is a whole number of vectors."""
    up = floats(scratch)
    gate = floats(scratch + BAND * TILE_ROW_BYTES)
    for row in range(rows):
        line = floats(out.address + row * out.stride)
        for i in range(WIDTH):
            gate[row * WIDTH + i] = line[i]
    for i in range(rows * WIDTH):
        up[i] = gate[i] * up[i] / (f32(1) + exp(-gate[i]))
    for row in range(rows):
        line = floats(out.address + row * out.stride)
        for i in range(WIDTH):
            line[i] = up[row * WIDTH + i]
