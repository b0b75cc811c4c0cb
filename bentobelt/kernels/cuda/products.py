"""The matrix product on a GPU."""

import math
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from bentobelt.graph.nodes import Activation
from bentobelt.kernels.cuda import fused, quantized
from bentobelt.kernels.reference.matrices import Matrix, QuantizedPart
from bentobelt.kernels.reference.products import TorchProducts
from bentobelt.kernels.self_check import passes
from bentobelt.quantized import Weight

GATE_COLUMNS = 1024
MAX_QUANTIZED_ROWS = 512  # more share one widening of the weights, and cuBLAS multiplies them
FEW_ROWS = 16  # these get narrow tiles, so that every multiprocessor has weights to read
TILE_INPUTS = 128
CHECK_TOLERANCE = 0.02  # of the product's length


class TritonProducts(TorchProducts):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self._kernel_works: dict[tuple[Any, ...], bool] = {}  # by what it is compiled for

    def matrix(self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None) -> Matrix:
        matrix = super().matrix(*parts, bias=bias, gate=gate)
        for part in matrix.parts:
            if isinstance(part, QuantizedPart) and _kind(part) not in self._kernel_works:
                self._kernel_works[_kind(part)] = passes(
                    "the Triton product for some weights", partial(self._check, part)
                )
        return matrix

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        rows = len(both)
        dim = both.shape[1] // 2
        out = both.new_empty(rows, dim)
        if rows:
            grid = (rows, triton.cdiv(dim, GATE_COLUMNS))
            fused.gated[grid](both, out, DIM=dim, WIDTH=GATE_COLUMNS, GELU=activation == "gelu_tanh")
        return out

    def quantized_product(self, x: Tensor, part: QuantizedPart, add_to: Tensor | None) -> Tensor:
        if 0 < len(x) <= MAX_QUANTIZED_ROWS and self._kernel_works[_kind(part)]:
            return _launch(x, part, add_to)
        return super().quantized_product(x, part, add_to)

    def _check(self, part: QuantizedPart) -> None:
        chance = torch.Generator().manual_seed(0)
        for rows in (1, FEW_ROWS + 1):
            x = torch.randn(rows, part.inputs, generator=chance, device="cpu").to(self.device, self.dtype)
            expected = super().quantized_product(x, part, None).float()
            error = (_launch(x, part, None).float() - expected).norm()
            if not error <= CHECK_TOLERANCE * expected.norm():
                raise ValueError(f"it is off by {error / expected.norm():.0%}")


def _launch(x: Tensor, part: QuantizedPart, add_to: Tensor | None) -> Tensor:
    rows = len(x)
    out = x.new_empty(rows, part.outputs) if add_to is None else add_to
    tile = FEW_ROWS if rows <= FEW_ROWS else 64
    quantized.quantized_product[triton.cdiv(part.outputs, tile), triton.cdiv(rows, tile)](
        x=x.contiguous(),
        codes=part.codes,
        scales=part.scales,
        offsets=or_unread(part.offsets, part.scales),
        scale_multipliers=or_unread(part.scale_multipliers, part.codes),
        offset_multipliers=or_unread(part.offset_multipliers, part.codes),
        levels=or_unread(part.levels, part.scales),
        bias=or_unread(part.bias, part.scales),
        out=out,
        rows=rows,
        outputs=part.outputs,
        zero=part.zero,
        **_constants(part),
        ADDS=add_to is not None,
        TILE_ROWS=tile,
        TILE_OUTPUTS=tile,
        TILE_INPUTS=TILE_INPUTS,
        num_stages=2,
    )
    return out


def _constants(part: QuantizedPart) -> dict[str, Any]:
    levels = "codes" if part.levels is None else "table"
    is_one_group = part.group == part.inputs
    return {
        "INPUTS": part.inputs,
        "GROUP": part.group,
        "SCALE_SPAN": part.inputs // part.scales.shape[1],
        "NIBBLES": part.has_nibbles,
        "LEVELS": "e4m3" if part.is_e4m3 else levels,
        "OFFSETS": part.offsets is not None,
        "MULTIPLIERS": part.scale_multipliers is not None,
        "BIAS": part.bias is not None,
        "PIECE": TILE_INPUTS if is_one_group else math.gcd(part.group, TILE_INPUTS),
    }


def _kind(part: QuantizedPart) -> tuple[Any, ...]:
    return tuple(_constants(part).values())


def or_unread(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A kernel takes a pointer even where a flag tells it not to read there."""
    return stand_in if tensor is None else tensor
