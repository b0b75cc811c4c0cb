"""gpt-oss's experts: 4-bit floats in blocks of 32 with a power of two for each, and a layer's experts in one tensor."""

from collections.abc import Callable
from functools import partial

import torch

from bentobelt.checkpoints.safetensors.codes import unpack
from bentobelt.checkpoints.safetensors.modules import Module
from bentobelt.checkpoints.safetensors.schemes import MX_BLOCK
from bentobelt.checkpoints.safetensors.tensors import StoredTensor
from bentobelt.quantized import Quantized, Weight

PROJECTIONS = ("gate_up_proj", "down_proj")
LEAVES = tuple(f"{projection}_{kind}" for projection in PROJECTIONS for kind in ("blocks", "scales"))
E2M1_BITS = 4
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # whole numbers, for integer kernels


def readers(experts: Module) -> dict[str, Callable[[], Weight]]:
    """Each expert's matrices, named as if it were a module of its own."""
    found: dict[str, Callable[[], Weight]] = {}
    for projection in PROJECTIONS:
        blocks = experts.stored(f"{projection}_blocks", (torch.uint8,), (None, None, None, MX_BLOCK.columns // 2))
        for expert in range(blocks.shape[0]):
            found[f"{experts.name}.{expert}.{projection}.weight"] = partial(_read, experts, projection, blocks, expert)
    return found


def _read(experts: Module, projection: str, blocks: StoredTensor, expert: int) -> Quantized:
    scales = experts.scales(f"{projection}_scales", blocks.shape[:-1], index=expert)
    pairs = blocks.read(expert).flatten(1)
    return Quantized(unpack(pairs, E2M1_BITS, 2 * pairs.shape[1]), E2M1_BITS, scales / 2, levels=DOUBLED_E2M1)
