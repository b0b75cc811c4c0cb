"""From a quantized matrix to the panels that `layout.py` describes, with its integers as they are."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.cpu.isa import round_up
from bentobelt.kernels.cpu.quantized.layout import BYTE, LINE, LINES, NIBBLE, Counts, Layout
from bentobelt.quantized import Quantized

SHORT_STEP = 32  # inputs that share a scale, unless a rotation has evened out their sizes
MAX_STEP = 2**16  # any longer could overflow int32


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
        padded = functional.pad(rows, (0, 0, 0, count * width - len(rows)))
        return padded.view(count, width, blocks, -1)

    column_scales, *halves = weight.in_halves()
    fields = [by_panel(each).permute(0, 2, 3, 1) for each in halves if each is not None]
    for multipliers in (weight.scale_multipliers, weight.offset_multipliers):
        if multipliers is not None:
            for_each_step = multipliers.repeat_interleave(blocks * plan.counts.steps // multipliers.shape[1], 1)
            fields.append(by_panel(for_each_step).permute(0, 2, 3, 1))
    codes = functional.pad(weight.codes, (0, plan.depth - weight.shape[1]))
    fields.append(_units(by_panel(codes.contiguous()), weight.bits))

    trailer = functional.pad(column_scales.flatten(), (0, count * width - len(column_scales)))
    trailer = trailer.view(count, width).view(torch.uint8)
    in_bytes = [field.reshape(count, blocks, -1).contiguous().view(torch.uint8) for field in fields]
    panels[:, : -trailer.shape[1]] = torch.cat(in_bytes, 2).flatten(1)
    panels[:, -trailer.shape[1] :] = trailer


def _units(codes: Tensor, bits: int) -> Tensor:
    """From [panels, width, blocks, a block's depth]. Four codes are moved at once, as an int32."""
    count, width, _, _ = codes.shape
    words = codes.view(count, width, -1).view(torch.int32).transpose(1, 2).contiguous()
    vectors = words.view(torch.uint8).view(count, -1, 2 * LINES, LINE * width // 2)
    if bits == BYTE:
        return vectors
    nibbles = vectors & (2**NIBBLE - 1) if bits > NIBBLE else vectors
    lines = nibbles[:, :, 0::2] | nibbles[:, :, 1::2] << NIBBLE
    if bits == NIBBLE:
        return lines
    more_bits = bits - NIBBLE
    high = (vectors >> NIBBLE).unflatten(2, (more_bits, -1))
    together = high[:, :, :, 0].clone()
    for index in range(1, BYTE // more_bits):
        together |= high[:, :, :, index] << index * more_bits
    return torch.cat([lines, together], 2)
