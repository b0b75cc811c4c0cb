"""A quantized weight beside its scales: FP8 in all its layouts, ModelOpt and compressed-tensors."""

import math

import torch
from torch import Tensor

from bentobelt.checkpoints.safetensors.codes import in_groups, unpack, words_for
from bentobelt.checkpoints.safetensors.modules import INDICES, WORDS, Module
from bentobelt.checkpoints.safetensors.mxfp4 import DOUBLED_E2M1, E2M1_BITS
from bentobelt.checkpoints.safetensors.schemes import Block
from bentobelt.quantized import Weight

LEAVES = (
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_scale_inv",  # in spite of its name, it multiplies the codes
    "weight_scale_2",
    "weight_global_scale",
    "weight_zero_point",
    "weight_g_idx",
)
CODE_TYPES = (torch.float8_e4m3fn, torch.uint8, torch.int8, torch.int32)
E4M3_NAN = 0x7F  # with either sign
E4M3 = tuple(
    torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().nan_to_num(0).tolist()
)


def read(module: Module) -> Weight:
    leaf = "weight_packed" if module.has("weight_packed") else "weight"
    stored = module.stored(leaf, CODE_TYPES, (None, None)).read()
    if stored.dtype == torch.float8_e4m3fn:
        return _fp8(module, stored.view(torch.uint8))
    if stored.dtype == torch.uint8:
        return _fp4(module, stored)
    if stored.dtype == torch.int8:
        return _bytes(module, stored)
    return _packed(module, stored)


def _fp8(module: Module, codes: Tensor) -> Weight:
    if (codes & E4M3_NAN).max() == E4M3_NAN:
        raise module.damage("has a weight that is NaN")
    return _small_floats(module, codes, 8, E4M3, level_unit=1)


def _fp4(module: Module, pairs: Tensor) -> Weight:
    codes = unpack(pairs, E2M1_BITS, 2 * pairs.shape[1])
    return _small_floats(module, codes, E2M1_BITS, DOUBLED_E2M1, level_unit=0.5)


def _small_floats(module: Module, codes: Tensor, bits: int, levels: tuple[float, ...], level_unit: float) -> Weight:
    if module.has("weight_zero_point") and module.tensors["weight_zero_point"].read().float().any():
        raise module.damage("has zero points for weights that are floats")
    block, scales = _scales(module, codes)
    has_global_scale = module.has("weight_scale_2") or module.has("weight_global_scale")
    if module.tensors[_scales_leaf(module)].dtype == torch.float8_e4m3fn and not has_global_scale:
        raise module.damage("has scales of 8 bits, but no global scale")
    groups = module.groups("weight_g_idx", codes.shape[1], block)
    return in_groups(codes, bits, _for_each_row(scales * level_unit, block, len(codes)), groups, levels=levels)


def _bytes(module: Module, signed: Tensor) -> Weight:
    if not module.scheme.bits:
        raise module.damage("has integers, though its config tells of floats")
    bits = max(module.scheme.bits)
    codes = signed.view(torch.uint8) + 2 ** (bits - 1)
    if int(codes.max()) >= 2**bits:
        raise module.damage(f"has a weight that does not fit in {bits} bits")
    return _integers(module, codes, bits)


def _packed(module: Module, words: Tensor) -> Weight:
    outputs, inputs = module.stored("weight_shape", INDICES, (2,)).read().tolist()
    if outputs != len(words):
        raise module.damage(f"has {len(words)} rows, but its weight_shape says {outputs}")
    bits = module.packed_bits(inputs, words.shape[1])
    return _integers(module, unpack(words, bits, inputs), bits)


def _integers(module: Module, codes: Tensor, bits: int) -> Weight:
    """A code is a signed integer plus half of its range."""
    outputs, inputs = codes.shape
    block, scales = _scales(module, codes)
    zeros: Tensor | int = 2 ** (bits - 1)
    if module.scheme.needs_zero_points or module.has("weight_zero_point"):
        zeros = _for_each_row(_zero_points(module, bits, scales.shape), block, outputs)
    groups = module.groups("weight_g_idx", inputs, block)
    return in_groups(codes, bits, _for_each_row(scales, block, outputs), groups, zeros)


def _zero_points(module: Module, bits: int, grid: torch.Size) -> Tensor:
    """As codes. They are signed bytes, or codes that are packed along the rows."""
    rows, groups = grid
    stored = module.stored("weight_zero_point", (torch.int8, *WORDS), None)
    if stored.dtype in WORDS:
        words = module.stored("weight_zero_point", WORDS, (words_for(rows, bits), groups)).read()
        return unpack(words.T, bits, rows).T
    if stored.shape != module.tensors[_scales_leaf(module)].shape:
        raise module.damage("has more or fewer zero points than scales")
    return stored.read().view(grid).int().add_(2 ** (bits - 1))


def _scales(module: Module, codes: Tensor) -> tuple[Block, Tensor]:
    """One for each block, in two dimensions."""
    outputs, inputs = codes.shape
    scales = module.scales(_scales_leaf(module))
    block = module.block(outputs, inputs, scales.shape)
    if module.has("weight_scale_2"):
        scales *= _global_scale(module, "weight_scale_2")
    if module.has("weight_global_scale"):
        scales /= _global_scale(module, "weight_global_scale")
    return block, scales.view(math.ceil(outputs / block.rows), -1)


def _scales_leaf(module: Module) -> str:
    return "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"


def _global_scale(module: Module, leaf: str) -> float:
    scale = module.scales(leaf)
    if scale.numel() != 1 or scale <= 0:
        raise module.damage(f"has a {leaf} that is not one positive number")
    return float(scale)


def _for_each_row(grid: Tensor, block: Block, outputs: int) -> Tensor:
    return grid.repeat_interleave(block.rows, 0)[:outputs]
