"""How a matrix is kept on a PyTorch device."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from bentobelt.graph.nodes import Activation
from bentobelt.quantized import Quantized, Transform, Weight, join_alike, multiplied

NIBBLE_BITS = 4
BYTE_BITS = 8


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True)
class QuantizedPart:
    """A Quantized on the device, with every tensor contiguous.

    With fewer than 8 bits, a row of codes has all their low nibbles, and then any higher bits. A byte's lowest field
    comes first.
    """

    codes: Tensor  # uint8 [outputs, inputs * bits / 8]
    bits: int
    inputs: int
    group: int
    row_factors: Tensor  # this and the next two are as `Quantized.in_halves` gives them
    scales: Tensor
    offsets: Tensor | None
    scale_multipliers: Tensor | None
    offset_multipliers: Tensor | None
    zero: float
    levels: Tensor | None  # float32
    is_e4m3: bool  # its codes are the bytes of that float, which a GPU decodes faster than it looks up levels
    transform: Transform | None
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.codes)

    def dequantize(self, rows: slice | Tensor) -> Tensor:
        """In float32, for the transformed input. It sends nothing to the device, so a graph can capture it."""
        codes = self.codes[rows]
        if self.bits < BYTE_BITS:
            low, high = codes.tensor_split([self.inputs // 2], 1)
            codes = _unpacked(low, NIBBLE_BITS)
            if self.bits > NIBBLE_BITS:
                codes |= _unpacked(high, self.bits - NIBBLE_BITS) << NIBBLE_BITS
        levels = codes.float() if self.levels is None else self.levels[codes.int()]
        groups: Tensor = levels.sub_(self.zero).unflatten(1, (-1, self.group))
        groups *= _for_each_group(self.scales, self.scale_multipliers, rows)
        if self.offsets is not None:
            groups += _for_each_group(self.offsets, self.offset_multipliers, rows)
        return groups.flatten(1).mul_(self.row_factors[rows])


Part: TypeAlias = Dense | QuantizedPart


@dataclass(frozen=True, eq=False)
class Matrix:
    parts: list[Part]  # one below the other, and no two neighbours in the same format
    gate: Activation | None
    experts: int = 0  # in each part, if those are stacks. They are not joined


def keep(
    weights: Sequence[Weight], bias: Tensor | None, dtype: torch.dtype, device: torch.device, joins: bool
) -> list[Part]:
    """Floats are kept in `dtype`. If it `joins` neighbours of one format, they take one launch."""
    transforms = {each.transform for each in weights if isinstance(each, Quantized)}
    on_device = {transform: _moved_transform(transform, device) for transform in transforms}
    parts: list[Part] = []
    first_row = 0
    weights = [each if isinstance(each, Quantized) else each.to(device, dtype).contiguous() for each in weights]
    for weight in join_alike(weights) if joins else weights:
        rows = slice(first_row, first_row + weight.shape[0])
        first_row = rows.stop
        own_bias = None if bias is None else bias[rows].to(device, torch.float32, copy=True)
        if isinstance(weight, Quantized):
            parts.append(_quantized(weight, on_device[weight.transform], own_bias, device))
        else:
            parts.append(Dense(weight, None if own_bias is None else own_bias.to(results_dtype(dtype, device))))
    return parts


def rows_of(part: Part, rows: slice) -> Part:
    by_row = {name: each for name, each in vars(part).items() if isinstance(each, Tensor) and name != "levels"}
    return replace(part, **{name: each[rows] for name, each in by_row.items()})  # type: ignore[arg-type]


def results_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """That of the activations, and of the weights that are not packed, beside matrices in `dtype`."""
    return torch.float32 if device.type == "cpu" else dtype


def _quantized(
    weight: Quantized, transform: Transform | None, bias: Tensor | None, device: torch.device
) -> QuantizedPart:
    inputs = weight.shape[1]
    codes = weight.codes
    bits = BYTE_BITS if inputs % BYTE_BITS else weight.bits
    if bits < BYTE_BITS:
        high = [_packed(codes >> NIBBLE_BITS, bits - NIBBLE_BITS)] if bits > NIBBLE_BITS else []
        codes = torch.cat([_packed(codes & (2**NIBBLE_BITS - 1), NIBBLE_BITS), *high], 1)
    row_factors, scales, offsets = weight.in_halves()
    levels = None if weight.levels is None else torch.tensor(weight.levels, dtype=torch.float32)
    return QuantizedPart(
        codes=codes.to(device).contiguous(),
        bits=bits,
        inputs=inputs,
        group=weight.group,
        row_factors=row_factors.to(device).contiguous(),
        scales=scales.to(device).contiguous(),
        offsets=_moved(offsets, device),
        scale_multipliers=_moved(weight.scale_multipliers, device),
        offset_multipliers=_moved(weight.offset_multipliers, device),
        zero=float(weight.zero),
        levels=_moved(levels, device),
        is_e4m3=levels is not None and _is_e4m3(levels),
        transform=transform,
        bias=bias,
    )


def _packed(fields: Tensor, bits: int) -> Tensor:
    count = BYTE_BITS // bits
    return functools.reduce(operator.or_, (fields[:, index::count] << index * bits for index in range(count)))


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & (2**bits - 1) for shift in range(0, BYTE_BITS, bits)], -1).flatten(1)


def _is_e4m3(levels: Tensor) -> bool:
    """No weight has a code that stands for NaN, so its level may be anything."""
    floats = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()
    return len(levels) == len(floats) and bool(((levels.cpu() == floats) | floats.isnan()).all())


def _moved_transform(transform: Transform | None, device: torch.device) -> Transform | None:
    if transform is None:
        return None
    return Transform(_moved(transform.order, device), _moved(transform.balance, device), transform.rotation)


def _moved(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else tensor.to(device).contiguous()


def _for_each_group(floats: Tensor, multipliers: Tensor | None, rows: slice | Tensor) -> Tensor:
    """[rows, groups, 1]."""
    return multiplied(floats[rows].float(), None if multipliers is None else multipliers[rows])[..., None]
