"""The products of all a layer's experts, as one list of tasks. Each expert's weights are read once for its rows.

A pair is a row and one of its experts, and has the number row * top_k + the expert's place in the row's routing.
`sort` writes int32s, end to end: the number of bands, the pairs in the order of their experts, and then the bands.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from bentobelt.kernels.cpu import activations
from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, FLOAT_BYTES, INT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.linear import BAND, add_bias, multiply_panel
from bentobelt.kernels.cpu.lines import LINE_BYTES, copy_line
from bentobelt.kernels.cpu.records import EXPERT_BAND_BYTES, FACTORS_BYTES, expert_band_at
from bentobelt.kernels.cpu.rounding import UNIT
from bentobelt.kernels.cpu.scalars import floats, ints
from bentobelt.kernels.cpu.tile import REPLACE, Input, Output
from bentobelt.kernels.cpu.vectors import I8, from_ir

BAND_BYTES = BAND * LINE_BYTES  # of a band's products with one panel


def sorted_width(top_k: int) -> int:
    """The int32s that `sort` may write for each row."""
    return 1 + top_k * (1 + EXPERT_BAND_BYTES // INT_BYTES)


def scratch_floats(piece_bytes: int) -> int:
    """For a band's products, its gates, and its inputs."""
    return (2 * BAND_BYTES + BAND * (piece_bytes + 2 * CACHE_LINE_BYTES)) // FLOAT_BYTES


@kernel
def _bands(address: int, rows: int, top_k: int) -> int:
    return address + (1 + rows * top_k) * INT_BYTES


@kernel
def sort(op: Any, rows: int, scratch: int) -> None:
    """One task, which sorts by counting. x is the routing."""
    places = ints(scratch)
    for expert in range(op.experts):
        places[expert] = 0
    for row in range(rows):
        for slot in range(op.top_k):
            places[np.int64(floats(op.x + row * op.x_stride)[slot])] += 1
    bands = _bands(op.out, rows, op.top_k)
    band_count = 0
    start = 0
    for expert in range(op.experts):
        count = places[expert]
        places[expert] = start
        for offset in range(0, count, BAND):
            band = expert_band_at(bands + band_count * EXPERT_BAND_BYTES)
            band.expert = expert
            band.first = start + offset
            band.rows = min(BAND, count - offset)
            band_count += 1
        start += count
    ints(op.out)[0] = band_count
    for row in range(rows):
        for slot in range(op.top_k):
            chosen = np.int64(floats(op.x + row * op.x_stride)[slot])
            ints(op.out)[1 + places[chosen]] = row * op.top_k + slot
            places[chosen] += 1


@kernel
def _panels(op: Any) -> int:
    """Of one expert, which has `dim` outputs."""
    return int((op.dim + WIDTH - 1) // WIDTH)


@kernel
def task_count(op: Any) -> int:
    return int(ints(op.y)[0] * _panels(op))


@kernel
def expert_linear(op: Any, rows: int, first: int, last: int, scratch: int) -> None:
    """A task is a band by WIDTH of its expert's outputs. y is what `sort` wrote. A row's sums are as in `linear`."""
    panels = _panels(op)
    product = Output(scratch, LINE_BYTES, REPLACE)
    stride = (op.piece_bytes + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES | CACHE_LINE_BYTES
    x = Input(scratch + 2 * BAND_BYTES, stride)
    for task in range(first, last):
        number, index = divmod(task, panels)
        band = expert_band_at(_bands(op.y, rows, op.top_k) + number * EXPERT_BAND_BYTES)
        pairs = ints(op.y + (1 + band.first) * INT_BYTES)
        count = np.int64(band.rows)
        if task == first or not index:
            _gather(op, pairs, count, x)
        panel = band.expert * panels + index
        multiply_panel(op, count, x, op.weights + panel * op.panel_bytes, product)
        if op.bias:
            add_bias(product, op.bias + panel * LINE_BYTES, count)
        _scatter(op, pairs, count, index * WIDTH, scratch)


@kernel
def _gather(op: Any, pairs: Any, count: int, x: Input) -> None:
    """A band's inputs, as a tile reads them."""
    for member in range(count):
        row, slot = divmod(pairs[member], op.top_k)
        source = op.x + row * op.x_stride + slot % op.pieces * op.piece_bytes
        if op.tile_rows:
            first = member // op.tile_rows * op.tile_rows  # of its tile
            _interleave(op, source, x.address + first * x.stride, member - first, min(op.tile_rows, count - first))
        else:
            for i in range(op.piece_bytes // INT_BYTES):
                ints(x.address + member * x.stride)[i] = ints(source)[i]


@kernel
def _interleave(op: Any, source: int, tile: int, own: int, rows: int) -> None:
    """From a row that was rounded alone, to its place among a tile's `rows`, as `rounding` describes it."""
    unit_bytes = UNIT * op.input_bytes
    size = op.depth * op.input_bytes
    apart = rows * unit_bytes
    for offset in range(0, unit_bytes, UNIT):
        target = tile + own * unit_bytes + offset
        for unit in range(source + offset, source + size, unit_bytes):
            _copy_unit(unit, target)
            target += apart
    target = tile + rows * size + own * FACTORS_BYTES
    for factors in range(source + size, source + size + op.blocks * op.steps * FACTORS_BYTES, FACTORS_BYTES):
        _copy_factors(factors, target)
        target += rows * FACTORS_BYTES


@kernel
def _scatter(op: Any, pairs: Any, count: int, column: int, scratch: int) -> None:
    """The products go to their pairs' columns. With an activation, they multiply that of what is there."""
    columns = min(WIDTH, op.dim - column)
    gates = scratch + BAND_BYTES
    if op.activation:
        for member in range(count):
            copy_line(_result(op, pairs[member], column), gates + member * LINE_BYTES)
        activations.gate(op.activation, floats(gates), floats(scratch), count * WIDTH)
    for member in range(count):
        line = scratch + member * LINE_BYTES
        out = _result(op, pairs[member], column)
        if columns == WIDTH:
            copy_line(line, out)
        else:
            for i in range(columns):
                floats(out)[i] = floats(line)[i]


@kernel
def _result(op: Any, pair: int, column: int) -> int:
    row, slot = divmod(pair, op.top_k)
    return int(op.out + row * op.out_stride + (slot * op.dim + column) * FLOAT_BYTES)


def _copier(size: int) -> Any:
    """A function that copies so many bytes, with no loop."""
    pointer = ir.VectorType(I8, size).as_pointer()

    @from_ir(types.void, types.int64, types.int64)
    def copy(b: Any, source: Any, target: Any) -> None:
        b.store(b.load(b.inttoptr(source, pointer), align=1), b.inttoptr(target, pointer), align=1)

    return copy


_copy_unit = _copier(UNIT)
_copy_factors = _copier(FACTORS_BYTES)
