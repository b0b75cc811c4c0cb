"""The product with quantized weights, which are widened in registers."""

import triton
import triton.language as tl

E4M3_AS_HALF = tl.constexpr(256.0)  # the two formats' exponents have biases that differ by 8


@triton.jit
def quantized_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    scale_multipliers: tl.tensor,
    offset_multipliers: tl.tensor,
    levels: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    zero: float,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    NIBBLES: tl.constexpr,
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
    part = (codes, scales, offsets, scale_multipliers, offset_multipliers, levels, zero)
    total = tile_product(
        x + row * INPUTS, row < rows, weight_row, part,
        INPUTS, GROUP, SCALE_SPAN, NIBBLES, LEVELS, OFFSETS, MULTIPLIERS, TILE_ROWS, TILE_OUTPUTS, TILE_INPUTS, PIECE,
    )  # fmt: skip
    if BIAS:
        total += tl.load(bias + output, output < outputs)[None, :]
    places = out + row * outputs + output[None, :]
    real = (row < rows) & (output[None, :] < outputs)
    if ADDS:
        total += tl.load(places, real).to(tl.float32)
    tl.store(places, total, real)


@triton.jit
def tile_product(
    x: tl.tensor,
    is_row: tl.tensor,
    weight_row: tl.tensor,
    part: tl.tuple,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    NIBBLES: tl.constexpr,
    LEVELS: tl.constexpr,
    OFFSETS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """x points to each row of inputs. It sums in float32, TILE_INPUTS at a time.

    Those are cut into pieces of PIECE, which each lie in one group. SCALE_SPAN inputs share a scale. LEVELS is "codes",
    "table" or "e4m3"; or "floats", if the codes are the weights themselves.
    """
    codes, scales, offsets, scale_multipliers, offset_multipliers, levels, zero = part
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        inputs = tl.load(x + column, is_row & (column < INPUTS), other=0.0)
        weights = _codes(codes, weight_row, start, INPUTS, TILE_INPUTS, NIBBLES)
        if LEVELS != "floats":
            pieces = tl.reshape(_levels(weights, levels, LEVELS) - zero, [TILE_OUTPUTS, TILE_INPUTS // PIECE, PIECE])
            first = tl.minimum(start + tl.arange(0, TILE_INPUTS // PIECE) * PIECE, INPUTS - 1)[None, :]
            of_scale = weight_row * (INPUTS // SCALE_SPAN) + first // SCALE_SPAN
            of_group = weight_row * (INPUTS // GROUP) + first // GROUP
            pieces *= _factor(scales + of_scale, scale_multipliers + of_group, MULTIPLIERS)
            if OFFSETS:
                pieces += _factor(offsets + of_scale, offset_multipliers + of_group, MULTIPLIERS)
            weights = tl.reshape(pieces, [TILE_OUTPUTS, TILE_INPUTS])
        total += tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), input_precision="ieee")
    return total


@triton.jit
def _codes(
    codes: tl.tensor,
    weight_row: tl.tensor,
    start: int,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    NIBBLES: tl.constexpr,
) -> tl.tensor:
    if NIBBLES:
        pair = start // 2 + tl.arange(0, TILE_INPUTS // 2)[None, :]
        pairs = tl.load(codes + weight_row * (INPUTS // 2) + pair, pair < INPUTS // 2, other=0)
        found = tl.interleave(pairs & 15, pairs >> 4)
    else:
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        found = tl.load(codes + weight_row * INPUTS + column, column < INPUTS, other=0)
    return found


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
def _factor(floats: tl.tensor, multipliers: tl.tensor, MULTIPLIERS: tl.constexpr) -> tl.tensor:
    """[outputs, pieces, 1]"""
    factor = tl.load(floats)
    if MULTIPLIERS:
        factor *= tl.load(multipliers).to(tl.float32)
    return factor[:, :, None]
