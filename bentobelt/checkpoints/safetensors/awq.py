"""AWQ's GEMM layout. Every tensor has the outputs last, and a word holds the codes of eight of them."""

import torch
from torch import Tensor

from bentobelt.checkpoints.safetensors.codes import in_groups
from bentobelt.checkpoints.safetensors.modules import WORDS, Module
from bentobelt.quantized import Weight

LEAVES = ("qweight", "qzeros", "scales")
BITS = 4
NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


def read(module: Module) -> Weight:
    words = module.stored("qweight", WORDS, (None, None)).read()
    codes = _by_output(words)
    outputs, inputs = codes.shape
    scales = module.scales("scales", (None, outputs)).T
    block = module.block(outputs, inputs, scales.shape)
    zeros: Tensor | int = 2 ** (BITS - 1)
    if module.scheme.needs_zero_points or module.has("qzeros"):
        zeros = _by_output(module.stored("qzeros", WORDS, (scales.shape[1], words.shape[1])).read())
    return in_groups(codes, BITS, scales, module.groups("g_idx", inputs, block), zeros)


def _by_output(words: Tensor) -> Tensor:
    """[columns, outputs / 8] to uint8 [outputs, columns]."""
    words = words.T.contiguous()
    nibbles = [(words >> nibble * BITS).to(torch.uint8) & (2**BITS - 1) for nibble in NIBBLE_OF_OUTPUT]
    return torch.stack(nibbles, 1).flatten(0, 1)
