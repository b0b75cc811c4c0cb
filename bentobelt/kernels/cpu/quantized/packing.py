"""From a quantized matrix to the panels that `layout.py` describes, with its integers as they are."""

import math
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.cpu.isa import round_up
from bentobelt.kernels.cpu.quantized.layout import BYTE, LINE, LINES, PIECES, Counts, Layout
from bentobelt.quantized import Quantized

SHORT_STEP = 32  # inputs that share a scale, unless a rotation has evened out their sizes
MAX_STEP = 2**16  # any longer could overflow int32
EACH_BYTE = 0x01010101


class Plan(NamedTuple):
    layout: Layout
    counts: Counts

    @property
    def depth(self) -> int:
        return self.step * self.counts.steps * self.counts.blocks

    @property
    def step(self) -> int:
        return self.counts.chunks * self.layout.chunk


def with_byte_levels(weight: Quantized) -> Quantized:
    """The same weights, with levels from 0 to 255. It must have `has_byte_levels`."""
    if weight.levels is None:
        return weight
    lowest = min(weight.levels)
    return replace(weight, levels=tuple(level - lowest for level in weight.levels), zero=weight.zero - lowest)


def plan(weight: Quantized) -> Plan:
    """For what `with_byte_levels` gives."""
    inputs = weight.shape[1]
    blocks = weight.scales.shape[1]
    group = weight.group if weight.group < inputs else round_up(inputs, SHORT_STEP)
    chunk = math.gcd(group, SHORT_STEP)
    is_rotated = weight.transform is not None and weight.transform.rotation > 1
    step = group if is_rotated and group <= MAX_STEP else chunk
    steps = inputs // weight.group // blocks * group // step
    layout = Layout(
        bits=weight.bits,
        levels=tuple(int(level) for level in weight.levels) if weight.levels else None,
        zero=int(weight.zero),
        has_offsets=weight.offsets is not None,
        multipliers=0 if weight.scale_multipliers is None else steps,
        chunk=chunk,
        long_steps=is_rotated,
    )
    return Plan(layout, Counts(blocks, steps, step // chunk))


def fill(panels: Tensor, weight: Quantized, plan: Plan, width: int) -> None:
    """`panels` are bytes, [outputs / width, a panel's]."""
    count = len(panels)
    blocks = plan.counts.blocks

    def by_panel(rows: Tensor) -> Tensor:
        """[panels, width, blocks, a block's]"""
        return pad(rows, row_multiple=width).contiguous().view(count, width, blocks, -1)

    column_scales, *halves = weight.in_halves()
    fields = [by_panel(each).permute(0, 2, 3, 1) for each in halves if each is not None]
    for multipliers in (weight.scale_multipliers, weight.offset_multipliers):
        if multipliers is not None:
            for_each_step = multipliers.repeat_interleave(blocks * plan.counts.steps // multipliers.shape[1], 1)
            fields.append(by_panel(for_each_step).permute(0, 2, 3, 1))
    fields.append(_units(by_panel(pad(weight.codes, column_multiple=plan.depth)), weight.bits))

    trailer = functional.pad(column_scales.flatten(), (0, count * width - len(column_scales)))
    trailer = trailer.view(count, width).view(torch.uint8)
    in_bytes = [field.reshape(count, blocks, -1).contiguous().view(torch.uint8) for field in fields]
    panels[:, : -trailer.shape[1]] = torch.cat(in_bytes, 2).flatten(1)
    panels[:, -trailer.shape[1] :] = trailer


def pad(matrix: Tensor, row_multiple: int = 1, column_multiple: int = 1) -> Tensor:
    """With zeros, and with no copy if none are needed."""
    rows, columns = matrix.shape
    more_rows = round_up(rows, row_multiple) - rows
    more_columns = round_up(columns, column_multiple) - columns
    if more_rows or more_columns:
        return functional.pad(matrix, (0, more_columns, 0, more_rows))
    return matrix


def _units(codes: Tensor, bits: int) -> Tensor:
    """From [panels, width, blocks, a block's depth]. Four codes are moved at once, as an int32."""
    count, width, _, _ = codes.shape
    words = codes.view(count, 2, width // 2, -1, LINES, LINE).view(torch.int32)[..., 0]
    vectors = words.permute(4, 1, 0, 3, 2).contiguous().flatten(0, 1)  # [8, panels, units, lanes]
    if bits < BYTE:
        vectors = torch.from_numpy(_stored(vectors.numpy().view(np.uint32), bits).view(np.int32))
    return vectors.permute(1, 2, 0, 3)


def _stored(vectors: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    stored = np.zeros((bits, *vectors.shape[1:]), np.uint32)
    for codes, pieces in zip(vectors, PIECES[bits], strict=True):
        if len(pieces) > 1:  # cancel what the shifts will bring along
            codes = reduce(np.bitwise_xor, [stored[piece.stored] >> piece.shift for piece in pieces], codes)
        for piece in pieces:
            stored[piece.stored] |= (codes & piece.mask * EACH_BYTE) << piece.shift
    return stored
