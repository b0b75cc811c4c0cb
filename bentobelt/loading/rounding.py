"""Rounding a matrix to 8 bits or fewer, with one scale for each row, which is what kernels multiply fastest.

That is precise only once outliers are gone. So each column is first balanced, until its weights and its inputs are of
like size, and then both are rotated, which spreads what is left. A row is then close to a normal distribution.
"""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bentobelt.checkpoints.stacks import HEAD_STACKS
from bentobelt.kernels.stored import StoredMatrix
from bentobelt.quantized import MAX_ROTATION, Quantized, Transform, Weight, as_floats, rotate

MIN_TOWER_ROTATION = 64
SLICE = 128  # outputs that are in float32 at once
FLOOR = 0.05  # no column is taken for smaller than this share of the median, since the sample is short
TINY = 1e-30

BYTE = 8
# For so many bits, the distance between levels, in deviations, that gives a normal distribution the least error.
SPACINGS = {4: 0.3352, 5: 0.1881, 6: 0.1041}
# int4 is a mix, as Q4_K_M is. For each weight, an MLP's way in harms the least and its way out the most.
MLP_IN = re.compile(r"\b(gate_proj|up_proj|gate_up_proj|input_linear|w1|w3|c_fc|fc1|fc_in|wi|wi_0|dense_h_to_4h)\b")
MLP_OUT = re.compile(r"\b(down_proj|output_linear|w2|mlp\.c_proj|fc2|fc_out|DenseReluDense\.wo|dense_4h_to_h)\b")


def bits_for(stored: StoredMatrix, parts: Sequence[Weight], nominal_bits: int | None) -> int | None:
    """None if it is not to be rounded, or has no more bits than that as it is."""
    if nominal_bits is None or stored.is_exact:
        return None
    bits = bits_by_name(stored.name, stored.is_table, nominal_bits)
    is_small = all(isinstance(part, Quantized) and part.bits <= bits and part.has_byte_levels for part in parts)
    return None if is_small else bits


def bits_by_name(name: str, is_table: bool, nominal_bits: int) -> int:
    if nominal_bits == BYTE or is_table or name.endswith(HEAD_STACKS):
        return BYTE
    return 4 if MLP_IN.search(name) else 6 if MLP_OUT.search(name) else 5


def bits_for_tower(stored: StoredMatrix, parts: Sequence[Weight], nominal_bits: int | None) -> int | None:
    """A vision tower's work is all products, so fewer than 8 bits would make it no faster.

    Its inputs have large outliers, and no sample balances them. So a matrix that cannot be rotated well stays as it is.
    """
    is_rotated_well = parts[0].shape[1] % MIN_TOWER_ROTATION == 0
    return bits_for(stored, parts, BYTE) if nominal_bits and is_rotated_well else None


def were_widened(stacks: Sequence[Weight]) -> bool:
    """As those are whose experts are quantized in different ways. In float32 they would take eight times the memory."""
    return any(isinstance(each, Tensor) and each.dtype == torch.float32 for each in stacks)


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
    zero = 2 ** (bits - 1)
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales = torch.empty(len(codes), 1)
    for rows, own_codes, own_scales in zip(_slices(weight), codes.split(SLICE), scales.split(SLICE), strict=True):
        if transform.balance is not None:
            rows = rows / transform.balance
        rows = rotate(rows, transform.rotation)
        levels = (rows / _spacings(rows, bits).clamp_min(TINY)).round_().clamp_(-zero, zero - 1)
        # This scale leaves the error at right angles to the row, so that products do not shrink.
        own_scales.copy_(_dot(rows, rows) / _dot(rows, levels).clamp_min(TINY))
        own_codes.copy_(levels.add_(zero))
    return Quantized(codes, bits, scales, zero=zero, transform=transform)


def _spacings(rows: Tensor, bits: int) -> Tensor:
    """At 8 bits nothing is cut off. With fewer, the largest weights are, for finer levels."""
    if bits == BYTE:
        return rows.abs().amax(1, keepdim=True) / torch.iinfo(torch.int8).max
    return (_dot(rows, rows) / rows.shape[1]).sqrt() * SPACINGS[bits]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _slices(weight: Weight) -> Iterator[Tensor]:
    for first in range(0, weight.shape[0], SLICE):
        yield as_floats(weight[first : first + SLICE]).detach().to("cpu", torch.float32)


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp_min(FLOOR * sizes.median()).clamp_min(1e-6 * sizes.max()).clamp_min(TINY)
