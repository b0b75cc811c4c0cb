"""The tensors of one quantized module, checked as they are read."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bentobelt.checkpoints.safetensors.codes import words_for
from bentobelt.checkpoints.safetensors.schemes import Block, Scheme
from bentobelt.checkpoints.safetensors.tensors import StoredTensor
from bentobelt.errors import StartupError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
SCALES = (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)  # the last is e8m0 too
WORDS = (torch.int32,)


@dataclass(frozen=True)
class Module:
    name: str
    tensors: Mapping[str, StoredTensor]  # by the last part of their names
    scheme: Scheme

    def has(self, leaf: str) -> bool:
        return leaf in self.tensors

    def stored(self, leaf: str, dtypes: Collection[torch.dtype], shape: tuple[int | None, ...] | None) -> StoredTensor:
        """None stands for any shape, or any size of one dimension."""
        if leaf not in self.tensors:
            raise self.damage(f"has no {leaf}")
        tensor = self.tensors[leaf]
        if tensor.dtype not in dtypes:
            raise self.damage(f"has its {leaf} in {tensor.type_name}")
        if 0 in tensor.shape or (shape is not None and not _fits(tensor.shape, shape)):
            expected = ", ".join(str(size or "any") for size in shape or [None])
            raise self.damage(f"has a {leaf} of shape {list(tensor.shape)}, not [{expected}]")
        return tensor

    def packed_bits(self, count: int, words: int) -> int:
        """Which of the scheme's widths makes so many words of so many codes."""
        for bits in self.scheme.bits:
            if words_for(count, bits) == words:
                return bits
        raise self.damage(f"packs {count} codes into {words} words, which does not match the bits in the config")

    def block(self, outputs: int, inputs: int, scales_shape: tuple[int, ...]) -> Block:
        """Which of the scheme's blocks gives so many scales. Writers differ in the dimensions of 1 that they keep."""
        for rows, columns in self.scheme.blocks:
            block = Block(min(rows or outputs, outputs), min(columns or inputs, inputs))
            grid = (math.ceil(outputs / block.rows), math.ceil(inputs / block.columns))
            if _without_ones(grid) == _without_ones(scales_shape):
                return block
        shapes = f"{list(scales_shape)} scales for {[outputs, inputs]} weights"
        raise self.damage(f"has {shapes}, which does not match the groups in the config")

    def scales(self, leaf: str, shape: tuple[int | None, ...] | None = None, index: int | None = None) -> Tensor:
        """In float32."""
        scales = self.stored(leaf, SCALES, shape).read(index)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        scales = scales.float()
        if not scales.isfinite().all():
            raise self.damage(f"has a {leaf} that is not finite")
        return scales

    def groups(self, leaf: str, inputs: int, block: Block) -> Tensor:
        """Each column's group: as the tensor `leaf` says, or else in order."""
        in_order = torch.arange(inputs, device="cpu") // block.columns
        is_needed = self.scheme.needs_column_groups and block.columns < inputs
        if not is_needed and not self.has(leaf):
            return in_order
        groups = self.stored(leaf, INDICES, (inputs,)).read().long()
        if (groups == -1).all():  # as compressed-tensors leaves one that it never filled
            return in_order
        if groups.min() < 0 or groups.max() > in_order[-1]:
            raise self.damage(f"has a {leaf} that names a group with no scale")
        return groups

    def damage(self, problem: str) -> StartupError:
        file = next(iter(self.tensors.values())).file
        return StartupError(f"cannot read {file} as {self.scheme.label}: {self.name!r} {problem}")


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    if len(shape) != len(expected):
        return False
    return all(wanted in (None, size) for size, wanted in zip(shape, expected, strict=True))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
