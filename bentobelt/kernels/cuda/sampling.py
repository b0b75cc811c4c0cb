"""top_k and top_p with no sort: each row's cut-off is found by a search among the bit patterns of its weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bentobelt.kernels.reference.sampling import TorchSampler

MAX_SELECTED = 256  # up to this many of the best tokens are picked out faster than the search runs
COLUMNS = 1024
BITS_OF_ONE = tl.constexpr(0x3F800000)  # the best token's weight. Floats from 0 to 1 are in the order of their bits
BITS = tl.constexpr(30)
BITS_A_PASS = tl.constexpr(3)
BOUNDS_A_PASS = tl.constexpr(8)


@triton.jit
def cut_offs(
    weights: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    vocabulary: int,
    COUNTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The highest bound such that a row's weights at or above it reach its target, in their sum or in their count.

    A program takes a row, and reads it once for every three bits of the bound. An infinite target gives zero.
    """
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    found = tl.zeros([1], tl.int32)
    if target < float("inf"):
        for done in range(0, BITS, BITS_A_PASS):
            tried = found + (tl.arange(0, BOUNDS_A_PASS) << (BITS - BITS_A_PASS - done))
            reached = tl.zeros([BOUNDS_A_PASS, WIDTH], tl.float32)
            for start in range(0, vocabulary, WIDTH):
                columns = start + tl.arange(0, WIDTH)
                weight = tl.load(weights + row * vocabulary + columns, columns < vocabulary, other=0.0)
                is_kept = weight.to(tl.int32, bitcast=True)[None, :] >= tried[:, None]
                if COUNTS:
                    reached += tl.where(is_kept, 1.0, 0.0)
                else:
                    reached += tl.where(is_kept, weight[None, :], 0.0)
            is_enough = (tl.sum(reached, 1) >= target) & (tried <= BITS_OF_ONE)
            found = tl.max(tl.where(is_enough, tried, found), 0, keep_dims=True)
    tl.store(bounds + row + tl.arange(0, 1), found.to(tl.float32, bitcast=True))


class TritonSampler(TorchSampler):
    def keep_top(self, weights: Tensor, top_k: Tensor | None, top_p: Tensor, candidates: int) -> Tensor:
        if candidates <= MAX_SELECTED:
            return super().keep_top(weights, top_k, top_p, candidates)
        if top_k is not None:
            weights = _cut(weights, top_k.float().masked_fill(top_k == 0, torch.inf), counts=True)
        targets = top_p * weights.sum(1, keepdim=True)
        return _cut(weights, targets.masked_fill(top_p >= 1, torch.inf), counts=False)


def _cut(weights: Tensor, targets: Tensor, counts: bool) -> Tensor:
    rows, vocabulary = weights.shape
    bounds = weights.new_empty(rows, 1)
    cut_offs[(rows,)](weights, targets.contiguous(), bounds, vocabulary, COUNTS=counts, WIDTH=COLUMNS, num_warps=8)
    return weights.masked_fill(weights < bounds, 0)
