"""Checks of a PyTorch or Triton backend's products, against float64 products of the dequantized weights."""

import torch
from torch.nn import functional

from bentobelt.quantized import Quantized, Transform, as_floats

E4M3 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0).tolist())
UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
KINDS = {
    "8 bits a row": {"bits": 8, "zero": 128, "rotation": 32},
    "4-bit levels": {"bits": 4, "group": 32, "levels": UNEVEN, "rotation": 8},
    "reordered": {"bits": 4, "group": 96, "offsets": True, "reordered": True},
    "multipliers": {"bits": 5, "group": 16, "offsets": True, "groups_in_block": 6},
    "multipliers alone": {"bits": 6, "group": 16, "zero": 32, "groups_in_block": 2},
    "e4m3": {"bits": 8, "group": 64, "levels": E4M3},
    "odd width": {"bits": 4, "zero": 8, "inputs": 37},
}


def quantized(
    outputs, bits, inputs=192, group=0, zero=0, levels=None, offsets=False, groups_in_block=0, **transform_options
):
    """Random, with products of about 1."""
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    if levels == E4M3:
        codes[codes & 127 == 127] = 0
    groups = inputs // (group or inputs)
    blocks = groups // (groups_in_block or 1)
    size = inputs**-0.5 / (max(levels) if levels else 2**bits)
    multipliers = [None, None]
    if groups_in_block:
        multipliers = torch.randint(-8, 8, (2, outputs, groups), dtype=torch.int8)
        size /= 4
    return Quantized(
        codes=codes,
        bits=bits,
        scales=((1 + torch.rand(outputs, blocks)) * size).half().float(),  # as in a file
        offsets=(-torch.rand(outputs, blocks) * size * 2**bits).half().float() if offsets else None,
        scale_multipliers=multipliers[0],
        offset_multipliers=multipliers[1] if offsets else None,
        zero=zero,
        levels=levels,
        transform=_transform(inputs, **transform_options),
    )


def _transform(inputs, rotation=1, reordered=False):
    if reordered:
        return Transform(order=torch.randperm(inputs))
    return Transform(balance=0.5 + torch.rand(inputs), rotation=rotation) if rotation > 1 else None


def check_product(products, tolerance, kind, rows, **changes):
    """With a bias, and then added to other rows."""
    torch.manual_seed(0)
    weight = quantized(70, **KINDS[kind] | changes)
    x = torch.randn(rows, weight.shape[1]).to(products.dtype)
    bias = torch.randn(70)
    before = torch.randn(rows, 70).to(products.dtype)
    expected = x.double() @ weight.dequantize().double().T
    x = x.to(products.device)
    _assert_close(products.linear(x, products.matrix(weight, bias=bias)), expected + bias, tolerance)
    add_to = before.to(products.device, copy=True)
    _assert_close(products.linear(x, products.matrix(weight), add_to), expected + before, tolerance)


def check_mixed_parts(products, tolerance, gate):
    torch.manual_seed(0)
    rotated = quantized(40, **KINDS["8 bits a row"])
    parts = [rotated[:16], rotated[16:], quantized(8, **KINDS["reordered"]), torch.randn(12, 192) / 14]
    if gate:
        parts = [rotated, quantized(40, **KINDS["multipliers"])]
    x = torch.randn(192, 3).T
    weights = torch.cat([as_floats(part) for part in parts])
    bias = torch.randn(len(weights))
    expected = x.double() @ weights.double().T + bias
    if gate == "silu":
        expected = functional.silu(expected[:, :40]) * expected[:, 40:]
    if gate == "gelu_tanh":
        expected = functional.gelu(expected[:, :40], approximate="tanh") * expected[:, 40:]
    matrix = products.matrix(*parts, bias=bias, gate=gate)
    _assert_close(products.multiply(x.to(products.device), matrix), expected, tolerance)
    assert products.multiply(x[:0].to(products.device), matrix).shape == (0, expected.shape[1])


def _assert_close(found, expected, tolerance):
    torch.testing.assert_close(found.double().cpu(), expected, atol=tolerance, rtol=tolerance)
