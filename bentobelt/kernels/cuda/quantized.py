"""The product with quantized weights, which are widened in registers."""

import triton
import triton.language as tl

E4M3_AS_HALF = tl.constexpr(256.0)  # the two formats' exponents have biases that differ by 8


@triton.jit(do_not_specialize=["rows"])
def quantized_product(
    x: tl.tensor,
    part: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    OFFSETS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    BIAS: tl.constexpr,
    ADDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """x [rows, INPUTS] by a `matrices.QuantizedPart`, to out [rows, outputs]. A program takes one tile of `out`."""
    row = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    output = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    weight_row = tl.minimum(output, outputs - 1)[:, None]
    total = tile_product(
        x + row * INPUTS, row < rows, weight_row, part,
        INPUTS, GROUP, SCALE_SPAN, BITS, LEVELS, OFFSETS, MULTIPLIERS, TILE_ROWS, TILE_OUTPUTS, TILE_INPUTS, PIECE,
    )  # fmt: skip
    if BIAS:
        total += tl.load(bias + output, output < outputs)[None, :]
    places = out + row * outputs + output[None, :]
    real = (row < rows) & (output[None, :] < outputs)
    if ADDS:
        total += tl.load(places, real).to(tl.float32)
    tl.store(places, total, real)


@triton.jit(do_not_specialize=["first_row", "rows"])
def dequantize(
    part: tl.tuple,
    out: tl.tensor,
    first_row: int,
    rows: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    OFFSETS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """So many rows of a part, to out [rows, INPUTS]. A program takes one tile."""
    row = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)[:, None]
    start = tl.program_id(1) * TILE_INPUTS
    weights = _weights(
        first_row + tl.minimum(row, rows - 1), start, part,
        INPUTS, GROUP, SCALE_SPAN, BITS, LEVELS, OFFSETS, MULTIPLIERS, TILE_OUTPUTS, TILE_INPUTS, PIECE,
    )  # fmt: skip
    column = start + tl.arange(0, TILE_INPUTS)[None, :]
    tl.store(out + row * INPUTS + column, weights, (row < rows) & (column < INPUTS))


@triton.jit
def tile_product(
    x: tl.tensor,
    is_row: tl.tensor,
    weight_row: tl.tensor,
    part: tl.tuple,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    OFFSETS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """x points to each row of inputs. It sums in float32, TILE_INPUTS at a time."""
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        inputs = tl.load(x + column, is_row & (column < INPUTS), other=0.0)
        weights = _weights(
            weight_row, start, part,
            INPUTS, GROUP, SCALE_SPAN, BITS, LEVELS, OFFSETS, MULTIPLIERS, TILE_OUTPUTS, TILE_INPUTS, PIECE,
        )  # fmt: skip
        if TILE_ROWS == 1:
            total += tl.sum(inputs.to(tl.float32) * weights.to(tl.float32), 1)[None, :]
        else:
            total += tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), input_precision="ieee")
    return total


@triton.jit
def _weights(
    weight_row: tl.tensor,
    start: int,
    part: tl.tuple,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    OFFSETS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """[TILE_OUTPUTS, TILE_INPUTS], from the column `start` on.

    Those are cut into pieces of PIECE, which each lie in one group. SCALE_SPAN inputs share a scale. LEVELS is "codes",
    "table" or "e4m3"; or "floats", if the codes are the weights themselves.
    """
    codes, row_factors, scales, offsets, scale_multipliers, offset_multipliers, levels, zero = part
    row = codes + weight_row * (INPUTS * BITS // 8)
    if BITS == 8:
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        weights = tl.load(row + column, column < INPUTS, other=0)
    else:
        weights = _fields(row, start, INPUTS, 4, TILE_OUTPUTS, TILE_INPUTS)
        if BITS > 4:
            weights |= _fields(row + INPUTS // 2, start, INPUTS, BITS - 4, TILE_OUTPUTS, TILE_INPUTS) << 4
    if LEVELS != "floats":
        pieces = tl.reshape(_levels(weights, levels, LEVELS) - zero, [TILE_OUTPUTS, TILE_INPUTS // PIECE, PIECE])
        first = tl.minimum(start + tl.arange(0, TILE_INPUTS // PIECE) * PIECE, INPUTS - 1)[None, :]
        of_scale = weight_row * (INPUTS // SCALE_SPAN) + first // SCALE_SPAN
        of_group = weight_row * (INPUTS // GROUP) + first // GROUP
        of_row = tl.load(row_factors + weight_row)
        pieces *= _factor(scales + of_scale, scale_multipliers + of_group, of_row, MULTIPLIERS)
        if OFFSETS:
            pieces += _factor(offsets + of_scale, offset_multipliers + of_group, of_row, MULTIPLIERS)
        weights = tl.reshape(pieces, [TILE_OUTPUTS, TILE_INPUTS])
    return weights


@triton.jit
def _fields(
    row: tl.tensor,
    start: int,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Of BITS each, where a byte's lowest comes first."""
    COUNT: tl.constexpr = 8 // BITS
    place = tl.multiple_of(start // COUNT, TILE_INPUTS // COUNT) + tl.arange(0, TILE_INPUTS // COUNT)[None, :]
    packed = tl.load(row + place, place < INPUTS // COUNT, other=0).to(tl.int32)
    fields = packed[:, :, None] >> (tl.arange(0, COUNT) * BITS)[None, None, :] & ((1 << BITS) - 1)
    return tl.reshape(fields, [TILE_OUTPUTS, TILE_INPUTS])


@triton.jit
def _levels(codes: tl.tensor, table: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    if LEVELS == "table":
        found = tl.load(table + codes.to(tl.int32))
    elif LEVELS == "e4m3":  # by its bits, since sm_80 has no such type
        wide = codes.to(tl.uint16)
        half_bits = ((wide & 128) << 8) | ((wide & 127) << 7)
        found = half_bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * E4M3_AS_HALF
    else:
        found = codes.to(tl.float32)
    return found


@triton.jit
def _factor(floats: tl.tensor, multipliers: tl.tensor, of_row: tl.tensor, MULTIPLIERS: tl.constexpr) -> tl.tensor:
    """[outputs, pieces, 1]"""
    factor = tl.load(floats).to(tl.float32) * of_row
    if MULTIPLIERS:
        factor *= tl.load(multipliers).to(tl.float32)
    return factor[:, :, None]
