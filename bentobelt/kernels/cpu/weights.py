"""A matrix's weights, laid out in the panels that the tile reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from bentobelt.graph.nodes import Activation
from bentobelt.kernels.cpu import tile
from bentobelt.kernels.cpu.isa import FEATURES, HAS_FLOAT16, ISA, WIDTH, round_up
from bentobelt.kernels.cpu.memory import Arena
from bentobelt.kernels.cpu.quantized import packing
from bentobelt.kernels.cpu.quantized.layout import panel_bytes
from bentobelt.kernels.cpu.quantized.packing import Plan
from bentobelt.kernels.cpu.rounding import MAX_ENTRY, row_scale
from bentobelt.kernels.cpu.vectors import has_short_pairs
from bentobelt.quantized import Quantized, Transform, Weight, as_floats, join_alike

KINDS = {
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16,
    torch.int16: tile.SCALED,
}
PAIRED_KINDS = (tile.PAIRS, tile.SCALED)  # these have two weights in an entry, and need 16-bit activations
MAX_INPUTS = 2**18
SLICE = 512  # outputs that are packed at once, so that no float32 copy of a whole matrix is made


@dataclass(frozen=True)
class Section:
    """Consecutive outputs whose weights have one format. A stack has its experts' panels one after another."""

    panels: torch.Tensor  # bytes: [outputs / WIDTH, a panel's]
    outputs: int  # of one expert, in a stack
    depth: int
    kind: int = 0  # of `tile`, unless it has a plan
    plan: Plan | None = None  # of quantized weights
    transform: Transform | None = None
    bias: torch.Tensor | None = None  # padded to whole panels


@dataclass(frozen=True, eq=False)
class Matrix:
    sections: tuple[Section, ...]  # side by side; but with a gate, the second multiplies the first's activation
    inputs: int
    gate: Activation | None

    @property
    def outputs(self) -> int:
        if self.gate:
            return self.sections[0].outputs
        return sum(section.outputs for section in self.sections)

    @property
    def nbytes(self) -> int:
        return sum(section.panels.nbytes for section in self.sections)


def fastest(stored: torch.dtype) -> torch.dtype:
    """The dtype, as wide as this one, that this CPU multiplies fastest. An x86 does twice as many int16 as floats."""
    if stored == torch.float32 or weight_kind(stored) == tile.PAIRS:
        return stored
    if has_short_pairs(FEATURES, ISA.lanes):
        return torch.int16
    return stored


def weight_kind(dtype: torch.dtype) -> int:
    """How the tile multiplies weights of this dtype."""
    if ISA.pairs and dtype == torch.bfloat16:
        return tile.PAIRS
    return KINDS[dtype]


class CpuPacker:
    """Keeps integers as they are, and floats in `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = torch.float32 if dtype == torch.float16 and not HAS_FLOAT16 else dtype
        self._arena = Arena()

    def matrix(
        self, *parts: Weight, bias: torch.Tensor | None = None, gate: Activation | None = None, experts: int = 0
    ) -> Matrix:
        _check(parts, bias, gate)
        count = experts or 1
        sections = []
        first = 0
        for weight in parts if gate else join_alike(parts):
            outputs = weight.shape[0] // count
            if experts and outputs % WIDTH:  # each expert starts a panel
                rows = torch.arange(round_up(outputs, WIDTH)).clamp(max=outputs - 1)
                weight = weight[(rows + outputs * torch.arange(count)[:, None]).flatten()]
            if isinstance(weight, Quantized) and weight.has_byte_levels:
                section = self._quantized(weight)
            else:
                section = self._wide(weight)
            own_bias = None
            if bias is not None:
                own = bias.detach()[first : first + count * outputs].float().view(count, outputs)
                own_bias = functional.pad(own, (0, -outputs % WIDTH))
            sections.append(replace(section, outputs=outputs, bias=own_bias))
            first += count * outputs
        return Matrix(tuple(sections), parts[0].shape[1], gate)

    def _wide(self, weight: Weight) -> Section:
        kind = weight_kind(self.dtype)
        outputs, inputs = weight.shape
        per_entry = 2 if kind in PAIRED_KINDS else 1
        depth = math.ceil(inputs / per_entry)
        lines = depth + 1 if kind == tile.SCALED else depth
        panels = self._panels(outputs, lines * WIDTH * per_entry * self.dtype.itemsize)
        _fill(panels.view(self.dtype).view(-1, lines, WIDTH, per_entry), weight, kind)
        return Section(panels, outputs, depth, kind)

    def _quantized(self, weight: Quantized) -> Section:
        outputs = weight.shape[0]
        plan = packing.plan(packing.with_byte_levels(weight[:1]))
        panels = self._panels(outputs, panel_bytes(plan.layout, plan.counts, WIDTH))
        for index, target in enumerate(panels.split(SLICE // WIDTH)):
            rows = weight[index * SLICE : (index + 1) * SLICE]
            packing.fill(target, packing.with_byte_levels(rows), plan, WIDTH)
        return Section(panels, outputs, plan.depth, plan=plan, transform=weight.transform)

    def _panels(self, outputs: int, size: int) -> torch.Tensor:
        return self._arena.take(math.ceil(outputs / WIDTH) * size).view(-1, size)


def _check(parts: Sequence[Weight], bias: torch.Tensor | None, gate: Activation | None) -> None:
    """The kernels check no bounds."""
    shapes = [tuple(part.shape) for part in parts]
    inputs = shapes[0][-1]
    fits = all(len(shape) == 2 and shape[0] > 0 and shape[1] == inputs for shape in shapes) and 0 < inputs <= MAX_INPUTS
    if gate:
        fits &= len(shapes) == 2 and shapes[0] == shapes[1]
    if bias is not None:
        fits &= bias.shape == (sum(shape[0] for shape in shapes),)
    if not fits:
        raise ValueError(f"weights of the shapes {shapes} and their bias do not make a matrix")


def _fill(panels: torch.Tensor, weight: Weight, kind: int) -> None:
    per_entry = panels.shape[-1]
    for index, target in enumerate(panels.split(SLICE // WIDTH)):
        rows = as_floats(weight[index * SLICE : (index + 1) * SLICE]).detach()
        rows = packing.pad(rows, row_multiple=WIDTH, column_multiple=per_entry).contiguous()
        if kind == tile.SCALED:
            rows = _quantize(rows)
        target.copy_(rows.view(len(target), WIDTH, -1, per_entry).transpose(1, 2))


def _quantize(weight: torch.Tensor) -> torch.Tensor:
    """Each row as int16, and its float32 scale as two more, as `rounding.quantize` writes activations."""
    weight = weight.detach().to(torch.float32, copy=True)
    length = weight.norm(dim=1, keepdim=True).numpy()
    largest = weight.abs().amax(1, keepdim=True).numpy()
    scales = torch.from_numpy(row_scale(length, largest, MAX_ENTRY))
    integers = weight.div_(scales).round_().to(torch.int16)
    return torch.cat([integers, scales.view(torch.int16)], 1)
