"""Random quantized weights of every form, and what they stand for, worked out with no code of ours."""

import torch
from scipy.linalg import hadamard

from bentobelt.quantized import Quantized, Transform

WIDE_LEVELS = tuple(sorted([-127, 113, *range(-98, 98, 14)]))
FORMS = {
    "4 bits": {"bits": 4, "group": 32, "zero": 8},
    "4 bits with multipliers": {"bits": 4, "group": 32, "block": 128, "offsets": True},
    "4 bits, reordered": {"bits": 4, "group": 128, "offsets": True, "order": True},
    "4 bits with wide levels": {"bits": 4, "group": 32, "block": 128, "levels": WIDE_LEVELS},
    "4 bits, rotated": {"bits": 4, "group": 128, "levels": tuple(range(-32, 32, 4)), "rotation": 64},
    "5 bits": {"bits": 5, "group": 32, "offsets": True},
    "6 bits": {"bits": 6, "group": 16, "block": 128, "zero": 32},
    "4 bits in groups of 16": {"bits": 4, "group": 16, "block": 128, "offsets": True},
    "4 bits with levels of 7": {"bits": 4, "group": 32, "levels": tuple(range(-56, 56, 7))},
    "6 bits, rotated": {"bits": 6, "zero": 32, "rotation": 64},
    "8 bits by row": {"bits": 8, "zero": 128, "inputs": 77},
    "8 bits, rotated": {"bits": 8, "zero": 128, "rotation": 4, "inputs": 100},
}


def random(outputs, bits, inputs=256, group=None, block=None, offsets=False, seed=0, **others):
    torch.manual_seed(seed)
    groups = inputs // (group or inputs)
    floats = inputs // block if block else groups
    fields = {"scales": (torch.randn(outputs, floats) / 2**bits).half().float()}
    if offsets:
        fields["offsets"] = torch.randn(outputs, floats).half().float()
    for name in list(fields) if block else []:
        fields[f"{name[:-1]}_multipliers"] = torch.randint(-128, 128, (outputs, groups), dtype=torch.int8)
    if others.pop("order", False):
        fields["transform"] = Transform(order=torch.randperm(inputs))
    if rotation := others.pop("rotation", None):
        fields["transform"] = Transform(balance=0.5 + torch.rand(inputs), rotation=rotation)
    return Quantized(torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8), bits, **fields, **others)


def exact(weight):
    """[outputs, inputs] in float64."""
    inputs = weight.shape[1]

    def spread(numbers):
        return 1 if numbers is None else numbers.double().repeat_interleave(inputs // numbers.shape[1], 1)

    levels = torch.tensor(weight.levels or range(256)).double()[weight.codes.long()]
    weights = (levels - weight.zero) * spread(weight.scales) * spread(weight.scale_multipliers)
    if weight.offsets is not None:
        weights += spread(weight.offsets) * spread(weight.offset_multipliers)
    transform = weight.transform or Transform()
    size = transform.rotation
    weights = weights @ torch.block_diag(*[torch.tensor(hadamard(size)).double() / size**0.5] * (inputs // size))
    if transform.balance is not None:
        weights *= transform.balance
    if transform.order is not None:
        weights = weights @ torch.eye(inputs).double()[transform.order]
    return weights
