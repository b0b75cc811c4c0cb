"""GPTQ's layout. Every tensor has the outputs last. Codes are packed along the inputs, and zeros along the outputs."""

from bentobelt.checkpoints.safetensors.codes import WORD_BITS, in_groups, unpack, words_for
from bentobelt.checkpoints.safetensors.modules import INDICES, WORDS, Module
from bentobelt.quantized import Weight

LEAVES = ("qweight", "qzeros", "scales", "g_idx")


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

    # The first version stores each zero point less one, so that 0 wraps around to the highest code.
    zeros = (unpack(zero_words, bits, outputs).T + module.scheme.zero_shift) & (2**bits - 1)
    groups = module.groups("g_idx", inputs, module.block(outputs, inputs, scales.shape))
    return in_groups(unpack(words, bits, inputs), bits, scales, groups, zeros)
