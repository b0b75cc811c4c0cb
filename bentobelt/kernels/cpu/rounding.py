"""Rounding rows of inputs for a product. A task is a row, and nothing in it depends on another row.

For quantized weights, a tile's rows lie together, in the room of as many strides. Each but the last has `op.tile_rows`.

    inputs   [depth / UNIT, rows, UNIT]   int8; or int16, with the even two of each four first
    factors  [steps, rows]                each a `records.FACTORS`

With `op.binary_scales`, each scale is a power of two, and the factors hold it times TO_INTEGER. The tile's integer sums
start from that float's bits. So as floats, they exceed it by the scaled sum, which then needs no multiplication.

For experts, `op.tile_rows` is 1 here, and a row may have several pieces, which are rounded apart.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, kernel
from bentobelt.kernels.cpu.records import FACTORS_BYTES, factors_at
from bentobelt.kernels.cpu.scalars import f32, floats, longs, rank, shorts, to_bfloat16, unrank
from bentobelt.kernels.cpu.tile import IN_ORDER, SCALED
from bentobelt.kernels.cpu.vectors import F32, I8, I16, I32, I64, Vectors, broadcast, emit_call, from_ir
from bentobelt.quantized import MAX_ROTATION

# The limits of a row of scaled int16. The length leaves room for rounding 400,000 entries.
MAX_ENTRY = 32_767
MAX_LENGTH = 46_000
MIN_SCALE = 1e-18

MAX_BYTE = 127
UNIT = 16  # inputs that are handled as one vector
UNIT_BYTES = UNIT * FLOAT_BYTES
FLOATS = ir.VectorType(F32, UNIT)
WORDS = ir.VectorType(I32, UNIT)
ROTATIONS = [2**power for power in range(1, MAX_ROTATION.bit_length())]
MANTISSA = 2**23 - 1
TO_INTEGER = 1.5 * 2**23  # added to a small float, this leaves it rounded in the low bits of the sum


def row_scale(length: Any, largest: Any, limit: Any) -> Any:
    """The scale for a row with this Euclidean length and largest entry. For weights it takes arrays of them."""
    return np.maximum(np.maximum(length / f32(MAX_LENGTH), largest / f32(limit)), f32(MIN_SCALE))


_row_scale = kernel(row_scale)


@kernel
def quantize(x: Any, count: int, limit: Any, address: int) -> Any:
    """Write x as whole pairs of int16, none over `limit`. Returns their scale, which is NaN unless all of x is finite.

    The scale keeps the integers' Euclidean length under the root of 2^31. So by Cauchy-Schwarz, the product of
    two such rows fits in int32, and it is exact in any order.
    """
    squares = f32(0)
    top = np.int32(0)
    for i in range(count):
        squares += x[i] * x[i]
        top = max(top, rank(abs(x[i])))  # `peak` would take another pass, and a copy without signs
    zero_or_nan = f32(0) * squares  # NaN unless all of x is finite, whatever a maximum makes of NaN
    scale = _row_scale(np.sqrt(squares), unrank(top), limit) + zero_or_nan
    inverse = f32(1) / scale
    out = shorts(address)
    for i in range(count):
        out[i] = np.int32(np.rint(x[i] * inverse))
    if count % 2:
        out[count] = 0
    return scale


@kernel
def to_halves(op: Any, first: int, last: int) -> None:
    """To 16 bits, for a product with PAIRS or SCALED."""
    for index in range(first * op.pieces, last * op.pieces):
        row, piece = divmod(index, op.pieces)
        x = floats(op.x + row * op.x_stride + piece * op.width * FLOAT_BYTES)
        out = op.out + row * op.out_stride + piece * op.piece_bytes
        if op.kind == SCALED:
            floats(out)[op.depth] = quantize(x, op.width, f32(MAX_ENTRY), out)
        else:
            for i in range(op.width):
                shorts(out)[i] = to_bfloat16(x[i])
            if op.width % 2:  # the tile reads whole pairs, and what the buffer last held could be a NaN
                shorts(out)[op.width] = 0


@kernel
def to_bytes(op: Any, rows: int, first: int, last: int, scratch: int) -> None:
    """To 8 bits, with a scale for each step, which is NaN or infinite if any of its inputs is."""
    steps = op.blocks * op.steps
    step_units = op.depth // UNIT // steps
    unit_bytes = UNIT * op.input_bytes
    for index in range(first * op.pieces, last * op.pieces):
        row, piece = divmod(index, op.pieces)
        _transform(op, floats(op.x + row * op.x_stride + piece * op.width * FLOAT_BYTES), scratch)
        own = row % op.tile_rows
        together = min(op.tile_rows, rows - (row - own))
        tile = op.out + (row - own) * op.out_stride + piece * op.piece_bytes
        factors = tile + together * op.depth * op.input_bytes + own * FACTORS_BYTES
        for number in range(steps):  # apart from the rounding, so that the CPU works on several steps at once
            largest = unrank(_largest_rank(scratch + number * step_units * UNIT_BYTES, step_units))
            scale = largest / f32(MAX_BYTE) + f32(MIN_SCALE)
            if op.binary_scales:
                scale = unrank(np.int32(rank(scale) + MANTISSA & ~MANTISSA)) + f32(0) * scale  # a NaN stays
            factors_at(factors + number * together * FACTORS_BYTES).scale = scale
        source = scratch
        target = tile + own * unit_bytes
        for _ in range(steps):
            step = factors_at(factors)
            inverse = f32(1) / step.scale
            total = _round(source, step_units, inverse, target, together * unit_bytes, op.input_bytes)
            step.sum = f32(total) * step.scale
            step.start = -op.zero * total
            if op.binary_scales:
                step.scale *= f32(TO_INTEGER)
                step.start += rank(step.scale)
            source += step_units * UNIT_BYTES
            target += step_units * together * unit_bytes
            factors += together * FACTORS_BYTES


@kernel
def _transform(op: Any, x: Any, address: int) -> None:
    """As `Transform.apply`, and padded with zeros to the panel's depth."""
    out = floats(address)
    if op.order:
        for i in range(op.width):
            out[i] = x[longs(op.order)[i]]
        _balance(op, out)
    elif op.balance:
        balance = floats(op.balance)
        for i in range(op.width):
            out[i] = x[i] * balance[i]
    else:
        for i in range(op.width):
            out[i] = x[i]
    for i in range(op.width, op.depth):
        out[i] = 0
    _rotate(op, address)


@kernel
def fold(op: Any, address: int, out: Any) -> None:
    """As `Transform.fold`, from a row of weights that is overwritten."""
    row = floats(address)
    _rotate(op, address)
    _balance(op, row)
    for i in range(op.width):
        out[longs(op.order)[i] if op.order else i] = row[i]


@kernel
def _balance(op: Any, row: Any) -> None:
    if op.balance:
        balance = floats(op.balance)
        for i in range(op.width):
            row[i] *= balance[i]


@kernel
def _rotate(op: Any, address: int) -> None:
    """The fast Hadamard transform: rounds of sums and differences, of pairs twice as far apart each time."""
    if op.rotation == 1:
        return
    shrink = f32(1) / np.sqrt(f32(op.rotation))
    for block in range(address, address + op.depth * FLOAT_BYTES, max(op.rotation, UNIT) * FLOAT_BYTES):
        _rotate_block(block, op.rotation, shrink)


def _at(b: Any, address: Any, kind: Any) -> Any:
    return b.inttoptr(address, kind.as_pointer())


def _reduce(b: Any, name: str, words: Any) -> Any:
    return emit_call(b, f"llvm.vector.reduce.{name}.v{UNIT}i32", I32, words)


@from_ir(types.void, types.int64, types.int64, types.float32)
def _rotate_block(b: Any, address: Any, rotation: Any, shrink: Any) -> None:
    """`rotation` inputs, or a unit if that is more. They stay in registers for all the rounds."""
    for size in Vectors(b, UNIT, ()).cases(rotation, ROTATIONS):
        places = [b.gep(_at(b, address, FLOATS), [I64(unit)]) for unit in range(max(1, size // UNIT))]
        units = [b.fmul(b.load(place, align=FLOAT_BYTES), broadcast(b, shrink, UNIT)) for place in places]
        for apart in (2**power for power in range(size.bit_length() - 1)):
            units = [_butterfly(b, units, index, apart) for index in range(len(units))]
        for unit, place in zip(units, places, strict=True):
            b.store(unit, place, align=FLOAT_BYTES)


def _butterfly(b: Any, units: list[Any], index: int, apart: int) -> Any:
    """One unit of a round. Of two inputs so far apart, the first becomes their sum and the second their difference."""
    x = units[index]
    if apart >= UNIT:
        partner = units[index ^ apart // UNIT]
        return b.fsub(partner, x, flags=IN_ORDER) if index & apart // UNIT else b.fadd(x, partner, flags=IN_ORDER)
    partners = b.shuffle_vector(x, x, WORDS([lane ^ apart for lane in range(UNIT)]))
    signs = FLOATS([-1.0 if lane & apart else 1.0 for lane in range(UNIT)])
    return emit_call(b, f"llvm.fmuladd.v{UNIT}f32", FLOATS, x, signs, partners)


@from_ir(types.int32, types.int64, types.int64)
def _largest_rank(b: Any, address: Any, units: Any) -> Any:
    """The `rank` of the largest magnitude."""
    top = cgutils.alloca_once_value(b, WORDS(None))
    with cgutils.for_range(b, units) as unit:
        words = b.load(b.gep(_at(b, address, WORDS), [unit.index]), align=FLOAT_BYTES)
        magnitudes = b.and_(words, WORDS([2**31 - 1] * UNIT))
        b.store(b.select(b.icmp_signed(">", magnitudes, b.load(top)), magnitudes, b.load(top)), top)
    return _reduce(b, "smax", b.load(top))


@from_ir(types.int32, types.int64, types.int64, types.float32, types.int64, types.int64, types.int64)
def _round(b: Any, source: Any, units: Any, inverse: Any, target: Any, stride: Any, input_bytes: Any) -> Any:
    """Writes each unit `stride` after the last, and returns the sum of the integers."""
    magic = FLOATS([TO_INTEGER] * UNIT)
    evens_first = WORDS([four + lane for four in range(0, UNIT, 4) for lane in (0, 2, 1, 3)])
    total = cgutils.alloca_once_value(b, WORDS(None))
    for size in Vectors(b, UNIT, ()).cases(input_bytes, (1, 2)):
        with cgutils.for_range(b, units) as unit:
            x = b.load(b.gep(_at(b, source, FLOATS), [unit.index]), align=FLOAT_BYTES)
            x = b.fmul(x, broadcast(b, inverse, UNIT))
            words = b.sub(b.bitcast(b.fadd(x, magic), WORDS), b.bitcast(magic, WORDS))
            b.store(b.add(b.load(total), words), total)
            if size == 1:
                narrowed = b.trunc(words, ir.VectorType(I8, UNIT))
            else:
                narrowed = b.trunc(b.shuffle_vector(words, words, evens_first), ir.VectorType(I16, UNIT))
            b.store(narrowed, _at(b, b.add(target, b.mul(unit.index, stride)), narrowed.type), align=1)
    return _reduce(b, "add", b.load(total))
