"""GPTQ's layout. Every tensor has the outputs last. Codes are packed along the inputs, and zeros along the outputs."""

import torch
from torch import Tensor

from bentobelt.checkpoints.safetensors.codes import WORD_BITS, in_groups, unpack, words_for
from bentobelt.checkpoints.safetensors.modules import INDICES, WORDS, Module
from bentobelt.quantized import Weight

LEAVES = ("qweight", "qzeros", "scales", "g_idx")
# From the words of zero points in turn, by their bits
SUBTRACTED = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}


def read(module: Module) -> Weight:
    words = module.stored("qweight", WORDS, (None, None)).read().T
    outputs = len(words)
    scales = module.scales("scales", (None, outputs)).T
    zero_words = module.stored("qzeros", WORDS, (scales.shape[1], None)).read()
    bits = module.packed_bits(outputs, zero_words.shape[1])
    inputs = words.shape[1] * WORD_BITS // bits
    if module.has("g_idx"):
        (inputs,) = module.stored("g_idx", INDICES, (None,)).shape
    module.stored("qweight", WORDS, (words_for(inputs, bits), outputs))

    if module.scheme.has_lowered_zeros:
        zeros = _raised_zeros(zero_words, bits, outputs, module.scheme.is_early_gptqmodel)
    else:
        zeros = unpack(zero_words, bits, outputs)
    groups = module.groups("g_idx", inputs, module.block(outputs, inputs, scales.shape))
    return in_groups(unpack(words, bits, inputs), bits, scales, groups, zeros.T)


def _raised_zeros(words: Tensor, bits: int, count: int, is_early_gptqmodel: bool) -> Tensor:
    """The first version subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.

    Codes of 3 bits straddle words, so most writers lower each on its own.
    """
    if bits == 3 and not is_early_gptqmodel:
        return (unpack(words, bits, count) + 1) & 0b111
    subtracted = torch.tensor(SUBTRACTED[bits], device="cpu")
    raised = words.long() + subtracted[torch.arange(words.shape[1], device="cpu") % len(subtracted)]
    return unpack(raised.to(torch.int32), bits, count)  # which drops the carry out of each word
