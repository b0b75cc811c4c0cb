"""A matrix of quantized weights, in the one form that every file format is read into and every device packs from."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

BITS = (4, 5, 6, 8)
MIN_GROUP = 16
MAX_ROTATION = 256
LARGEST_HALF = 14  # a row's largest float16 is under 2 to this power


@dataclass(frozen=True, eq=False)
class Transform:
    """What is done to an input before it meets the codes, in this order. Parts of a matrix share one."""

    order: Tensor | None = None  # int64 [inputs]: column i of the codes meets input order[i]
    balance: Tensor | None = None  # float32 [inputs], which multiplies the input
    rotation: int = 1  # a power of two: blocks of this many inputs get a Hadamard transform

    def __post_init__(self) -> None:
        """Kernels read both by address."""
        if self.order is not None:
            object.__setattr__(self, "order", self.order.long().contiguous())
        if self.balance is not None:
            object.__setattr__(self, "balance", self.balance.float().contiguous())

    def apply(self, x: Tensor) -> Tensor:
        if self.order is not None:
            x = x[..., self.order]
        if self.balance is not None:
            x = x * self.balance
        return rotate(x, self.rotation)

    def fold(self, rows: Tensor) -> Tensor:
        """From weights for the transformed input, those that give the same products with the input as it comes."""
        rows = rotate(rows, self.rotation)
        if self.balance is not None:
            rows = rows * self.balance
        if self.order is not None:
            rows = rows[..., self.order.argsort()]
        return rows


@dataclass(frozen=True, eq=False)
class Quantized:
    """[outputs, inputs], where a weight is (level - zero) * scale + offset. A code's level is itself, or in `levels`.

    A row is cut into equal groups, which are the whole row or a multiple of MIN_GROUP. Each has its scale and offset.
    With multipliers, several groups share a float, and each multiplies it by a small integer of its own.
    """

    codes: Tensor  # uint8 [outputs, inputs], each under 2**bits
    bits: int
    scales: Tensor  # float32 [outputs, groups], or fewer with multipliers
    offsets: Tensor | None = None  # as `scales`
    scale_multipliers: Tensor | None = None  # int8 [outputs, groups]
    offset_multipliers: Tensor | None = None  # the same; there if `offsets` and `scale_multipliers` are
    zero: float = 0
    levels: tuple[float, ...] | None = None  # one for each code
    transform: Transform | None = None

    def __post_init__(self) -> None:
        """The kernels trust all of this."""
        problem = self._problem()
        if problem:
            raise ValueError(f"a quantized matrix of shape {list(self.shape)} {problem}")

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def group(self) -> int:
        """How many weights share a scale."""
        per_group = self.scales if self.scale_multipliers is None else self.scale_multipliers
        return self.shape[1] // per_group.shape[1]

    @property
    def has_byte_levels(self) -> bool:
        """Whether its levels are whole, within a byte's range, and if in a table then few. FP8's are not."""
        levels = self.levels or range(2**self.bits)
        is_whole = all(float(number).is_integer() for number in (*levels, self.zero))
        return is_whole and max(levels) - min(levels) < 2**8 and (self.levels is None or self.bits == min(BITS))

    def group_scales(self) -> Tensor:
        return multiplied(self.scales, self.scale_multipliers)

    def group_offsets(self) -> Tensor | None:
        return None if self.offsets is None else multiplied(self.offsets, self.offset_multipliers)

    def in_halves(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """As devices hold them: a float32 factor for each row, and the scales and offsets over that, in float16."""
        factors = self._row_factors()

        def halves(floats: Tensor) -> Tensor:
            return (floats / factors).nan_to_num(0, 0, 0).half()  # if one is not finite, nor is its row's factor

        return factors, halves(self.scales), None if self.offsets is None else halves(self.offsets)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return self._with_rows(lambda name: getattr(self, name)[rows])

    def dequantize(self) -> Tensor:
        """In float32, for the input as it comes."""
        if self.levels is None:
            levels = self.codes.float()
        else:
            levels = torch.tensor(self.levels, dtype=torch.float32, device=self.codes.device)[self.codes.int()]
        groups: Tensor = levels.sub_(self.zero).unflatten(1, (-1, self.group))
        groups *= self.group_scales()[..., None]
        offsets = self.group_offsets()
        if offsets is not None:
            groups += offsets[..., None]
        weights = groups.flatten(1)
        return self.transform.fold(weights) if self.transform else weights

    @staticmethod
    def join(parts: Sequence["Quantized"]) -> "Quantized":
        """One below the other. They may differ only in their rows."""
        if len(parts) == 1:
            return parts[0]
        return parts[0]._with_rows(lambda name: torch.cat([getattr(part, name) for part in parts]))

    def _row_factors(self) -> Tensor:
        """[outputs, 1]. A power of two brings any floats into float16's range, and leaves one of those exact."""
        if self.offsets is None and self.scales.shape[1] == 1:
            return self.scales
        largest = self.scales.abs().amax(1, keepdim=True)
        if self.offsets is not None:
            largest = torch.maximum(largest, self.offsets.abs().amax(1, keepdim=True))
        power = torch.exp2((largest.frexp().exponent - LARGEST_HALF).clamp_min(-126).float())
        return torch.where(largest.isfinite(), power, largest)

    def _by_row(self) -> dict[str, Tensor]:
        names = ("codes", "scales", "offsets", "scale_multipliers", "offset_multipliers")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _with_rows(self, rows_of: Callable[[str], Tensor]) -> "Quantized":
        return replace(self, **{name: rows_of(name) for name in self._by_row()})  # type: ignore[arg-type]

    def _format(self) -> tuple[object, ...]:
        widths = {name: tensor.shape[1] for name, tensor in self._by_row().items()}
        return (widths, self.bits, self.zero, self.levels, self.transform)

    def _problem(self) -> str | None:
        if any(tensor.ndim != 2 or len(tensor) != len(self.codes) for tensor in self._by_row().values()):
            return "has scales or offsets for another number of rows"
        if self.codes.dtype != torch.uint8 or self.bits not in BITS:
            return f"has codes of {self.bits} bits in {self.codes.dtype}"
        if self.levels is not None and len(self.levels) != 2**self.bits:
            return f"has {len(self.levels)} levels for {self.bits} bits"
        inputs = self.shape[1]
        blocks = self.scales.shape[1]
        groups = blocks if self.scale_multipliers is None else self.scale_multipliers.shape[1]
        if not 0 < blocks <= groups <= inputs or groups % blocks or inputs % groups:
            return f"cannot be cut into {groups} equal groups"
        if groups > 1 and self.group % MIN_GROUP:
            return f"has groups of {self.group}, which is no multiple of {MIN_GROUP}"
        if self.offsets is not None and self.offsets.shape != self.scales.shape:
            return "has more or fewer offsets than scales"
        expected = None if self.offsets is None else _shape(self.scale_multipliers)
        if _shape(self.offset_multipliers) != expected:
            return "has multipliers for its offsets that do not match those for its scales"
        return self._transform_problem()

    def _transform_problem(self) -> str | None:
        if self.transform is None:
            return None
        inputs = self.shape[1]
        order = self.transform.order
        if order is not None and not torch.equal(order.sort().values.cpu(), torch.arange(inputs)):
            return "has an order that does not name each column once"
        rotation = self.transform.rotation
        divides = math.gcd(inputs, MAX_ROTATION) % rotation == 0
        if _shape(self.transform.balance) not in (None, (inputs,)) or not divides:
            return "has a transform for another number of inputs"
        return None


Weight: TypeAlias = Tensor | Quantized


def as_floats(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def join_alike(parts: Sequence[Weight]) -> list[Weight]:
    """Neighbours of one format are joined, one below the other."""
    joined: list[Weight] = []
    for _, neighbours in itertools.groupby(parts, lambda part: isinstance(part, Quantized) and part._format()):
        alike: list[Any] = list(neighbours)
        if isinstance(alike[0], Quantized):
            joined.append(Quantized.join(alike))
        else:
            joined.append(torch.cat(alike) if len(alike) > 1 else alike[0])
    return joined


def rotate(x: Tensor, size: int) -> Tensor:
    """An orthonormal Hadamard transform of each `size` numbers in a row. It is its own inverse."""
    if size == 1:
        return x
    blocks: Tensor = x.unflatten(-1, (-1, size))
    return (blocks @ _hadamard(size, x.device, x.dtype)).flatten(-2)


@functools.cache
def _hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix.div(math.sqrt(size)).to(device, dtype)


def multiplied(floats: Tensor, multipliers: Tensor | None) -> Tensor:
    """Scales or offsets, as [outputs, groups]."""
    if multipliers is None:
        return floats
    by_float: Tensor = multipliers.unflatten(1, (floats.shape[1], -1))
    return (by_float * floats[..., None]).flatten(1)


def _shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape
