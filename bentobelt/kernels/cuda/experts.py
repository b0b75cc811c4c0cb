"""The products of all a layer's experts in one launch, with nothing read on the host.

A pair is a row and one of its experts, and has the number row * top_k + the expert's place in the row's routing.
"""

import triton
import triton.language as tl

from bentobelt.kernels.cuda.quantized import tile_product

TILE_PAIRS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["pair_count"])
def sort_pairs(chosen: tl.tensor, pairs: tl.tensor, extents: tl.tensor, pair_count: int) -> None:
    """`chosen` has each pair's expert. A program takes an expert, and lists its pairs after those of earlier ones.

    `extents` get where each expert's pairs start, and where they stop.
    """
    expert = tl.program_id(0)
    place = tl.zeros([], tl.int32)
    for start in range(0, pair_count, TILE_PAIRS):
        pair = start + tl.arange(0, TILE_PAIRS)
        place += tl.sum((tl.load(chosen + pair, pair < pair_count, other=expert) < expert).to(tl.int32), 0)
    tl.store(extents + 2 * expert, place)
    for start in range(0, pair_count, TILE_PAIRS):
        pair = start + tl.arange(0, TILE_PAIRS)
        is_own = tl.load(chosen + pair, pair < pair_count, other=-1) == expert
        tl.store(pairs + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)
    tl.store(extents + 2 * expert + 1, place)


@triton.jit(do_not_specialize=["is_by_pair"])
def expert_product(
    x: tl.tensor,
    chosen: tl.tensor,
    pairs: tl.tensor,
    extents: tl.tensor,
    part: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: int,
    is_by_pair: int,
    PAIRS_A_ROW: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_SPAN: tl.constexpr,
    BITS: tl.constexpr,
    LEVELS: tl.constexpr,
    OFFSETS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """To out [pairs, outputs]. PAIRS_A_ROW pairs share each row of x. A program takes TILE_OUTPUTS of one expert.

    With fewer pairs than experts, the grid `is_by_pair`: the first of an expert's sorted pairs stands for the expert.
    """
    number = tl.program_id(1).to(tl.int64)
    expert = number
    if is_by_pair:
        expert = tl.load(chosen + tl.load(pairs + number))
    first = tl.load(extents + 2 * expert)
    stop = tl.load(extents + 2 * expert + 1)
    if is_by_pair:
        stop = tl.where(first == number, stop, first)
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    weight_row = expert * outputs + tl.minimum(output, outputs - 1)
    while first < stop:
        place = first + tl.arange(0, TILE_ROWS)[:, None]
        pair = tl.load(pairs + place, place < stop, other=0)
        total = tile_product(
            x + pair // PAIRS_A_ROW * INPUTS, place < stop, weight_row[:, None], part, INPUTS,
            GROUP, SCALE_SPAN, BITS, LEVELS, OFFSETS, MULTIPLIERS, TILE_ROWS, TILE_OUTPUTS, TILE_INPUTS, PIECE,
        )  # fmt: skip
        if BIAS:
            total += tl.load(bias + weight_row).to(tl.float32)[None, :]
        tl.store(out + pair * OUT_STRIDE + output[None, :], total, (place < stop) & (output[None, :] < outputs))
        first += TILE_ROWS
