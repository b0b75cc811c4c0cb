"""The operations that treat each row alone. Each takes the op and a range of its tasks."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu.isa import TALL, WIDTH, kernel
from bentobelt.kernels.cpu.program import GATED, step_at
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, rank, read, shorts, to_bfloat16, unrank
from bentobelt.kernels.cpu.tile import PAIRS, SCALED, multiply, panel_bytes

BAND = 8 * TALL  # rows that stay in the L2 cache while panels stream past them
AHEAD = 384  # bytes to prefetch for each row, when one pass over a panel is all there is
# The limits of a row of scaled integers. The length leaves room for rounding 400,000 entries.
LARGEST, LONGEST, LEAST_STEP = 32_767, 46_000, 1e-18


@kernel
def embed(op: Any, first: int, last: int) -> None:
    """A task is a row. The table is read from its panels, so a tied head needs no second copy."""
    tokens, pack = ints(step_at(op.step).tokens), 2 if op.kind in (PAIRS, SCALED) else 1
    for row in range(first, last):
        panel, column = divmod(tokens[row], WIDTH)
        weights, out = op.weights + panel * panel_bytes(op.kind, op.depth), floats(op.out + row * op.out_stride)
        for i in range(op.width):
            index = (i // pack * WIDTH + column) * pack + i % pack
            if op.kind == SCALED:
                out[i] = shorts(weights)[index] * floats(weights)[op.depth * WIDTH + column]
            else:
                out[i] = read(op.kind, weights, index)


@kernel
def gather(op: Any, first: int, last: int) -> None:
    wanted = ints(step_at(op.step).wanted)
    for row in range(first, last):
        x, out = floats(op.x + wanted[row] * op.x_stride), floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] = x[i]


def row_step(length: Any, largest: Any) -> Any:
    """The step for a row with this Euclidean length and largest entry. For weights it takes arrays of them."""
    return np.maximum(np.maximum(length / f32(LONGEST), largest / f32(LARGEST)), f32(LEAST_STEP))


_row_step = kernel(row_step)


@kernel
def scale(x: Any, count: int, address: int) -> None:
    """Write x as int16 multiples of a step, and then the step, which is NaN or infinite if any of x is.

    The step keeps the integers' Euclidean length under the root of 2^31. So by Cauchy-Schwarz, the product of
    two such rows fits in int32, and it is exact in any order.
    """
    squares, top = f32(0), np.int32(0)
    for i in range(count):
        squares += x[i] * x[i]
        top = max(top, rank(abs(x[i])))  # `peak` would take another pass, and a copy without signs
    step = _row_step(np.sqrt(squares), unrank(top)) + f32(0) * squares
    out, steps = shorts(address), f32(1) / step
    for i in range(count):
        out[i] = np.int32(np.rint(x[i] * steps))
    floats(address)[(count + 1) // 2] = step


@kernel
def narrow(op: Any, first: int, last: int) -> None:
    """A task is a row, which is made 16 bits wide for a product with PAIRS or SCALED."""
    for row in range(first, last):
        x, out = floats(op.x + row * op.x_stride), op.out + row * op.out_stride
        if op.kind == SCALED:
            scale(x, op.width, out)
        else:
            for i in range(op.width):
                shorts(out)[i] = to_bfloat16(x[i])


@kernel
def rms_norm(x: Any, gain: Any, out: Any, count: int, eps: float) -> None:
    total = f32(0)
    for i in range(count):
        total += x[i] * x[i]
    scale = f32(1) / np.sqrt(total / f32(count) + eps)
    for i in range(count):
        out[i] = x[i] * scale * gain[i]


@kernel
def norm(op: Any, first: int, last: int) -> None:
    for row in range(first, last):
        x, out = floats(op.x + row * op.x_stride), floats(op.out + row * op.out_stride)
        rms_norm(x, floats(op.weights), out, op.width, op.eps)


@kernel
def linear_tasks(op: Any, rows: int) -> int:
    return int((rows + BAND - 1) // BAND * ((op.width + WIDTH - 1) // WIDTH))


@kernel
def linear(op: Any, rows: int, first: int, last: int, scratch: int) -> None:
    """A task is a band of rows by WIDTH output columns. A gated matrix has its gate and up panels in turn."""
    panels, bands = (op.width + WIDTH - 1) // WIDTH, (rows + BAND - 1) // BAND
    size, parts = panel_bytes(op.kind, op.depth), 2 if op.code == GATED else 1
    for task in range(first, last):
        band, panel = divmod(task, panels)
        row = rows * band // bands
        count = rows * (band + 1) // bands - row
        out = op.out + row * op.out_stride + panel * WIDTH * 4
        ahead = size if count > TALL else AHEAD * (count if op.kind == SCALED else 4)  # few floats take as long as 4
        for part in range(parts):
            index = panel * parts + part
            # The panel is one piece. With a stride of 0, any readable address will do as its table.
            w = (op.weights + index * size, op.depth, op.step, 0, op.depth, ahead)
            to = (out, op.out_stride, op.add) if part == 0 else (scratch, WIDTH * 4, 0)
            multiply(op.kind, count, (op.x + row * op.x_stride, op.x_stride), w, to)
            if op.bias:
                bias = floats(op.bias + index * WIDTH * 4)
                for r in range(count):
                    line = floats(to[0] + r * to[1])
                    for i in range(WIDTH):
                        line[i] += bias[i]
        if parts == 2:
            _swiglu(out, op.out_stride, scratch, count)


@kernel
def _swiglu(out: int, out_stride: int, scratch: int, rows: int) -> None:
    """out = silu(out) * scratch, by way of one contiguous array, whose length is a whole number of vectors."""
    up, gate = floats(scratch), floats(scratch + BAND * WIDTH * 4)
    for row in range(rows):
        line = floats(out + row * out_stride)
        for i in range(WIDTH):
            gate[row * WIDTH + i] = line[i]
    for i in range(rows * WIDTH):
        up[i] = gate[i] * up[i] / (f32(1) + exp(-gate[i]))
    for row in range(rows):
        line = floats(out + row * out_stride)
        for i in range(WIDTH):
            line[i] = up[row * WIDTH + i]
