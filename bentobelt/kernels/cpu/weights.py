"""A matrix's weights, laid out in the panels that the tile reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from bentobelt.kernels.cpu import tile
from bentobelt.kernels.cpu.dense import row_scale
from bentobelt.kernels.cpu.isa import FEATURES, ISA, WIDTH, round_up
from bentobelt.kernels.cpu.memory import Arena

KINDS = {
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16,
    torch.int16: tile.SCALED,
}
PAIRED_KINDS = (tile.PAIRS, tile.SCALED)  # these have two weights in an entry, and need 16-bit activations
SLICE = 512  # outputs that are packed at once, so that no float32 copy of a whole matrix is made


@dataclass(frozen=True)
class Matrix:
    panels: torch.Tensor  # [outputs / WIDTH, sides, lines, WIDTH, weights in an entry]; a gated matrix has two sides
    bias: torch.Tensor | None  # [outputs / WIDTH, sides, WIDTH]
    depth: int
    inputs: int
    outputs: int
    gated: bool


def fastest(stored: torch.dtype) -> torch.dtype:
    """The dtype, as wide as this one, that this CPU multiplies fastest. An x86 does twice as many int16 as floats."""
    if stored == torch.float32 or weight_kind(stored) == tile.PAIRS:
        return stored
    if tile.PAIR_PRODUCTS[ISA.lanes].feature in FEATURES:
        return torch.int16
    return stored


def weight_kind(dtype: torch.dtype) -> int:
    """How the tile multiplies weights of this dtype."""
    if ISA.pairs and dtype == torch.bfloat16:
        return tile.PAIRS
    return KINDS[dtype]


def pack(
    parts: Sequence[torch.Tensor], bias: torch.Tensor | None, gated: bool, dtype: torch.dtype, arena: Arena
) -> Matrix:
    kind = weight_kind(dtype)
    sides = parts if gated or len(parts) == 1 else [torch.cat(list(parts))]
    outputs, inputs = sides[0].shape
    per_entry = 2 if kind in PAIRED_KINDS else 1
    depth = math.ceil(inputs / per_entry)
    lines = depth + 1 if kind == tile.SCALED else depth
    shape = (math.ceil(outputs / WIDTH), len(sides), lines, WIDTH, per_entry)
    panels = arena.take(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
    for side, weight in enumerate(sides):
        _fill(panels[:, side], weight, kind)
    if bias is not None:
        bias = _pad(bias.float().view(len(sides), -1), row_multiple=1, column_multiple=WIDTH)
        bias = bias.view(len(sides), -1, WIDTH).transpose(0, 1).contiguous()
    return Matrix(panels, bias, depth, inputs, outputs, gated)


def _fill(panels: torch.Tensor, weight: torch.Tensor, kind: int) -> None:
    per_entry = panels.shape[-1]
    weight = _pad(weight, row_multiple=WIDTH, column_multiple=per_entry)
    for rows, target in zip(weight.split(SLICE), panels.split(SLICE // WIDTH), strict=True):
        if kind == tile.SCALED:
            rows = _quantize(rows)
        target.copy_(rows.view(len(target), WIDTH, -1, per_entry).transpose(1, 2))


def _pad(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    """With zeros, and with no copy if none are needed."""
    rows, columns = matrix.shape
    more_rows = round_up(rows, row_multiple) - rows
    more_columns = round_up(columns, column_multiple) - columns
    if more_rows or more_columns:
        return functional.pad(matrix, (0, more_columns, 0, more_rows))
    return matrix


def _quantize(weight: torch.Tensor) -> torch.Tensor:
    """Each row as int16, and its float32 scale as two more, as `dense.quantize` writes activations."""
    weight = weight.detach().to(torch.float32, copy=True)
    length = weight.norm(dim=1, keepdim=True).numpy()
    largest = weight.abs().amax(1, keepdim=True).numpy()
    scales = torch.from_numpy(row_scale(length, largest))
    integers = weight.div_(scales).round_().to(torch.int16)
    return torch.cat([integers, scales.view(torch.int16)], 1)
