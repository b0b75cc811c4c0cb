"""Rounding a matrix to 8 or 4 bits, with one scale for each row, which is what kernels multiply fastest.

That is precise only once outliers are gone. So each column is first balanced, until its weights and its inputs are of
like size, and then both are rotated, which spreads what is left. A row is then close to a normal distribution.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bentobelt.quantized import Quantized, Transform, Weight, as_floats, rotate

MAX_ROTATION = 256
SLICE = 128  # outputs that are in float32 at once
FLOOR = 0.05  # no column is taken for smaller than this share of the median, since the sample is short
TINY = 1e-30

BYTE_ZERO = 128
BYTE_TOP = 127
# The 16 levels with the least error for a normal distribution, as whole numbers. Their range is under 64, so that
# AVX2 can sum two lines of products in int16.
LEVELS = (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 14, 18, 23, 31)
LEVELS_PER_DEVIATION = 11.52


def rounded(parts: Sequence[Weight], bits: int, input_sizes: Tensor | None = None) -> list[Quantized]:
    """The parts of one matrix. `input_sizes` are each input's root mean square, if they are known."""
    inputs = parts[0].shape[1]
    balance = None
    if input_sizes is not None:
        squares = sum((rows.square().sum(0) for part in parts for rows in _slices(part)), torch.zeros(inputs))
        balance = (_floored(squares.sqrt()) / _floored(input_sizes)).sqrt()
        balance /= balance.median()
    transform = Transform(balance=balance, rotation=math.gcd(inputs, MAX_ROTATION))
    return [_rounded(part, bits, transform) for part in parts]


def _rounded(weight: Weight, bits: int, transform: Transform) -> Quantized:
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales = torch.empty(len(codes), 1)
    round_rows = _round_to_bytes if bits == 8 else _round_to_levels
    for rows, own_codes, own_scales in zip(_slices(weight), codes.split(SLICE), scales.split(SLICE), strict=True):
        if transform.balance is not None:
            rows = rows / transform.balance
        own_scales.copy_(round_rows(rotate(rows, transform.rotation), own_codes))
    if bits == 8:
        return Quantized(codes, bits, scales, zero=BYTE_ZERO, transform=transform)
    return Quantized(codes, bits, scales, levels=LEVELS, transform=transform)


def _round_to_bytes(rows: Tensor, codes: Tensor) -> Tensor:
    """Fills in the codes, and returns the scales."""
    scales = rows.abs().amax(1, keepdim=True) / BYTE_TOP
    codes.copy_((rows / scales.clamp_min(TINY)).round_().add_(BYTE_ZERO))
    return scales


def _round_to_levels(rows: Tensor, codes: Tensor) -> Tensor:
    """As `_round_to_bytes`. The scale leaves the error at right angles to the row, so that products do not shrink."""
    lengths: Tensor = rows.norm(dim=1, keepdim=True)
    deviations = (lengths * rows.shape[1] ** -0.5).clamp_min(TINY)
    # Every boundary between two levels is a multiple of a half, so the count of halves decides the code.
    halves = rows * (2 * LEVELS_PER_DEVIATION / deviations)
    halves = halves.sub_(2 * LEVELS[0]).to(torch.int32).clamp_(0, len(_code_of_halves()) - 1).flatten()
    codes.copy_(_code_of_halves().index_select(0, halves).view_as(codes))
    levels = _level_of_halves().index_select(0, halves).view_as(rows)
    return lengths.square() / levels.mul_(rows).sum(1, keepdim=True).clamp_min(TINY)


@functools.cache
def _code_of_halves() -> Tensor:
    middles = torch.arange(LEVELS[0], LEVELS[-1], 0.5) + 0.25
    return (middles[:, None] - torch.tensor(LEVELS)).abs().argmin(1).to(torch.uint8)


@functools.cache
def _level_of_halves() -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float32)[_code_of_halves().long()]


def _slices(weight: Weight) -> Iterator[Tensor]:
    for first in range(0, weight.shape[0], SLICE):
        yield as_floats(weight[first : first + SLICE]).detach().to("cpu", torch.float32)


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp_min(FLOOR * sizes.median()).clamp_min(1e-6 * sizes.max()).clamp_min(TINY)
