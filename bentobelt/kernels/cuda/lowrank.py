"""The two halves of LoRA, for all of a step's adapters in one launch each.

`segments` is [count, 3]: a first row, a number of rows up to TILE_ROWS, and the address of a packed adapter.
`shrunk` is [SPLITS, rows, MAX_RANKS] of float32: the sums over each share of the inputs.
"""

import triton
import triton.language as tl

from bentobelt.kernels import adapters

SITE_FIELDS = tl.constexpr(adapters.SITE_FIELDS)
MAX_RANKS = tl.constexpr(adapters.MAX_SITE_RANKS)
A, RANKS, B, PANELS, DEPTH, FIRST_RANKS = map(tl.constexpr, range(adapters.SITE_FIELDS))
SEGMENT_FIELDS = tl.constexpr(len(adapters.Segment._fields))
TILE_RANKS = tl.constexpr(16)


@triton.jit(do_not_specialize=["segments", "site", "rows"])
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    segments: tl.tensor,
    site: int,
    rows: int,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """The grid is (segments, SPLITS)."""
    segment = segments + tl.program_id(0) * SEGMENT_FIELDS
    count = tl.load(segment + 1)
    if count == 0:
        return
    fields = tl.load(segment + 2).to(tl.pointer_type(tl.int64)) + site * SITE_FIELDS
    a = tl.load(fields + A).to(tl.pointer_type(x.dtype.element_ty))
    rank_count = tl.load(fields + RANKS).to(tl.int32)
    row = tl.load(segment) + tl.arange(0, TILE_ROWS)[:, None]
    is_own = tl.arange(0, TILE_ROWS)[:, None] < count
    split = tl.program_id(1)
    first_rank = 0
    while first_rank < rank_count:
        rank = first_rank + tl.arange(0, TILE_RANKS)[None, :]
        sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
        for start in range(0, INPUTS, SPLITS * TILE_INPUTS):
            column = start + split * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
            inputs = tl.load(x + row * INPUTS + column[None, :], is_own & (column[None, :] < INPUTS), 0)
            weights = tl.load(a + rank * INPUTS + column[:, None], (rank < rank_count) & (column[:, None] < INPUTS), 0)
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")
        tl.store(shrunk + (split * rows + row) * MAX_RANKS + rank, sums, is_own & (rank < rank_count))
        first_rank += TILE_RANKS


@triton.jit(do_not_specialize=["segments", "site", "rows"])
def expand(
    shrunk: tl.tensor,
    out: tl.tensor,
    segments: tl.tensor,
    site: int,
    rows: int,
    outputs: int,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """Adds to `out`. The grid is (segments, panels), and a panel has TILE_OUTPUTS columns."""
    segment = segments + tl.program_id(0) * SEGMENT_FIELDS
    count = tl.load(segment + 1)
    if count == 0:
        return
    fields = tl.load(segment + 2).to(tl.pointer_type(tl.int64)) + site * SITE_FIELDS
    panel = tl.program_id(1)
    if panel >= tl.load(fields + PANELS):
        return
    depth = tl.load(fields + DEPTH).to(tl.int32)
    b = tl.load(fields + B).to(tl.pointer_type(out.dtype.element_ty)) + panel * depth * TILE_OUTPUTS
    first_rank = tl.load(tl.load(fields + FIRST_RANKS).to(tl.pointer_type(tl.int64)) + panel)
    row = tl.load(segment) + tl.arange(0, TILE_ROWS)[:, None]
    is_own = tl.arange(0, TILE_ROWS)[:, None] < count
    column = tl.arange(0, TILE_OUTPUTS)[None, :]
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    first_line = 0
    while first_line < depth:
        line = first_line + tl.arange(0, TILE_RANKS)
        inputs = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            place = shrunk + (split * rows + row) * MAX_RANKS + first_rank + line[None, :]
            inputs += tl.load(place, is_own & (line[None, :] < depth), 0)
        weights = tl.load(b + line[:, None] * TILE_OUTPUTS + column, line[:, None] < depth, 0)
        sums = tl.dot(inputs.to(weights.dtype), weights, sums, input_precision="ieee")
        first_line += TILE_RANKS
    column += panel * TILE_OUTPUTS
    target = out + row * outputs + column
    is_inside = is_own & (column < outputs)
    tl.store(target, (tl.load(target, is_inside).to(tl.float32) + sums).to(out.dtype.element_ty), is_inside)
