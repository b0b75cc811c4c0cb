"""The matrix product, as tasks for a tile."""

from typing import Any

from bentobelt.kernels.cpu import activations
from bentobelt.kernels.cpu.calls import TileArguments, call
from bentobelt.kernels.cpu.isa import TALL, WIDTH, kernel
from bentobelt.kernels.cpu.lines import LINE_BYTES, add_line, copy_line
from bentobelt.kernels.cpu.lowrank import expand, prefetch_expansion
from bentobelt.kernels.cpu.scalars import floats
from bentobelt.kernels.cpu.tile import SCALED, Input, Output, multiply, whole_panel

BAND = 8 * TALL  # rows that stay in the L2 cache while panels stream past them
AHEAD = 384  # bytes to prefetch for each row, when one pass over a panel is all there is
FLOAT_ROWS = 4  # a few rows of floats take as long as this many
# Bytes: enough to cover the latency of memory, at 40 GB/s for each core of a Zen 5 and 20 of a Zen 3. More is slower.
QUANTIZED_AHEAD = 6144 if WIDTH > 16 else 2048


@kernel
def _bands(op: Any, rows: int) -> int:
    band = BAND // op.tile_rows * op.tile_rows if op.tile_rows else BAND
    return int((rows + band - 1) // band)


@kernel
def task_count(op: Any, rows: int) -> int:
    panels = (op.width + WIDTH - 1) // WIDTH
    return int(_bands(op, rows) * panels)


@kernel
def linear(op: Any, rows: int, first: int, last: int, scratch: int) -> None:
    """A task is a band of rows by WIDTH output columns."""
    bands = _bands(op, rows)
    panels = (op.width + WIDTH - 1) // WIDTH
    together = op.tile_rows if op.tile_rows else 1  # rows whose inputs lie together, which no band may part
    pieces = (rows + together - 1) // together
    for task in range(first, last):
        band, index = divmod(task, panels)
        row = pieces * band // bands * together
        count = min(rows, pieces * (band + 1) // bands * together) - row
        x = Input(op.x + row * op.x_stride, op.x_stride)
        out = Output(op.out + row * op.out_stride + index * LINE_BYTES, op.out_stride, op.add)
        product = Output(scratch, LINE_BYTES, add=0) if op.activation else out
        panel = op.weights + index * op.panel_bytes
        if op.shrunk:
            prefetch_expansion(op, row, count, index)
        multiply_panel(op, count, x, panel, product)
        if op.shrunk:
            expand(op, row, count, index, product)
        if op.bias:
            add_bias(product, op.bias + index * LINE_BYTES, count)
        if op.activation:
            _gate(op.activation, out, scratch, count)


@kernel
def multiply_panel(op: Any, rows: int, x: Input, panel: int, out: Output) -> None:
    if op.tile_rows:
        _multiply_quantized(op, rows, x, panel, out)
    else:
        _multiply(op, rows, x, panel, out)


@kernel
def _multiply(op: Any, rows: int, x: Input, panel: int, out: Output) -> None:
    if rows > TALL:  # several tiles pass over this panel, which is time enough to fetch the next
        ahead = op.panel_bytes
    elif op.kind == SCALED:
        ahead = AHEAD * rows
    else:
        ahead = AHEAD * FLOAT_ROWS
    multiply(op.tile, op.kind, rows, x, whole_panel(op, panel, op.depth, ahead), out)


@kernel
def _multiply_quantized(op: Any, rows: int, x: Input, panel: int, out: Output) -> None:
    """Each tile prefetches a share of the next panel, as large as its share of the rows."""
    chunks = op.blocks * op.steps * op.chunks
    ahead = panel + (op.panel_bytes if rows > op.tile_rows else QUANTIZED_AHEAD)
    for row in range(0, rows, op.tile_rows):
        count = min(op.tile_rows, rows - row)
        inputs = x.address + row * x.stride
        pace = op.panel_bytes * count // (rows * chunks)
        arguments = TileArguments(
            rows=count,
            inputs=inputs,
            factors=inputs + count * op.depth * op.input_bytes,
            panel=panel,
            blocks=op.blocks,
            steps=op.steps,
            chunks=op.chunks,
            ahead=ahead,
            pace=pace,
            out=out.address + row * out.stride,
            out_stride=out.stride,
            add=out.add,
        )
        call(op.tile, arguments)
        ahead += pace * chunks


@kernel
def add_bias(out: Output, bias: int, rows: int) -> None:
    for row in range(rows):
        add_line(bias, out.address + row * out.stride)


@kernel
def _gate(activation: int, out: Output, scratch: int, rows: int) -> None:
    """out = activation(out) * scratch, by way of one contiguous array, whose length is a whole number of vectors."""
    gates = scratch + BAND * LINE_BYTES
    for row in range(rows):
        copy_line(out.address + row * out.stride, gates + row * LINE_BYTES)
    activations.gate(activation, floats(gates), floats(scratch), rows * WIDTH)
    for row in range(rows):
        copy_line(scratch + row * LINE_BYTES, out.address + row * out.stride)
