"""The matrix product on a GPU."""

import math
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from bentobelt.graph.nodes import Activation
from bentobelt.kernels.cuda import experts, fused, quantized
from bentobelt.kernels.cuda.card import MAX_REGISTERS, MIN_TILE, Card, ProductTiles
from bentobelt.kernels.reference.matrices import BYTE_BITS, Dense, Matrix, Part, QuantizedPart
from bentobelt.kernels.reference.products import TorchProducts
from bentobelt.kernels.self_check import passes
from bentobelt.quantized import Transform, Weight

GATE_COLUMNS = 1024
# More rows than these share one dequantization of the weights, and cuBLAS multiplies them.
MAX_QUANTIZED_ROWS = 512
MAX_WITHOUT_TENSOR_CORES = 8  # cuBLAS has them even on a T4
CHECK_TOLERANCE = 0.02  # of the product's length
OPTIONAL_TENSORS = ("row_factors", "scales", "offsets", "scale_multipliers", "offset_multipliers", "levels")


class TritonProducts(TorchProducts):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.card = Card.of(device)
        self.reads_on_host = False  # which experts were chosen, for want of a kernel. No graph can do that
        self._kernel_works: dict[tuple[Any, ...], bool] = {}  # by what it is compiled for

    def matrix(
        self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None, experts: int = 0
    ) -> Matrix:
        matrix = super().matrix(*parts, bias=bias, gate=gate, experts=experts)
        for part in matrix.parts:
            if experts and (kind := ("experts", *_kind(part))) not in self._kernel_works:
                check = partial(self._check_experts, Matrix([part], None, experts))
                self._kernel_works[kind] = passes("the Triton product for experts, and CUDA graphs", check)
                self.reads_on_host |= not self._kernel_works[kind]
            elif not experts and isinstance(part, QuantizedPart) and _kind(part) not in self._kernel_works:
                check = partial(self._check, part)
                self._kernel_works[_kind(part)] = passes("the Triton product for some weights", check)
        return matrix

    def expert_linear(self, x: Tensor, chosen: Tensor, matrix: Matrix) -> Tensor:
        if self.reads_on_host or not len(x):
            return super().expert_linear(x, chosen, matrix)
        out = self._launch_experts(x, chosen, matrix)
        return self.gated(out, matrix.gate) if matrix.gate else out

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        rows = len(both)
        dim = both.shape[1] // 2
        out = both.new_empty(rows, dim)
        if rows:
            grid = (rows, triton.cdiv(dim, GATE_COLUMNS))
            fused.gated[grid](both, out, DIM=dim, WIDTH=GATE_COLUMNS, GELU=activation == "gelu_tanh")
        return out

    def quantized_product(self, x: Tensor, part: QuantizedPart, add_to: Tensor | None) -> Tensor:
        if 0 < len(x) <= self._max_quantized_rows and self._kernel_works[_kind(part)]:
            return self._launch(x, part, add_to)
        return super().quantized_product(x, part, add_to)

    def dequantized(self, part: QuantizedPart, rows: slice, dtype: torch.dtype) -> Tensor:
        if not self._kernel_works[_kind(part)]:
            return super().dequantized(part, rows, dtype)
        return self._launch_dequantize(part, rows, dtype)

    @property
    def _max_quantized_rows(self) -> int:
        return MAX_QUANTIZED_ROWS if self.card.has_tensor_cores(self.dtype) else MAX_WITHOUT_TENSOR_CORES

    def _check(self, part: QuantizedPart) -> None:
        chance = torch.Generator().manual_seed(0)
        reference = TorchProducts(self.dtype, self.device)
        for rows in (1, min(MIN_TILE + 1, self._max_quantized_rows)):
            x = torch.randn(rows, part.inputs, generator=chance, device="cpu").to(self.device, self.dtype)
            _check_close(self._launch(x, part, None), reference.quantized_product(x, part, None))
        last = slice(max(0, part.outputs - MIN_TILE - 1), None)
        _check_close(self._launch_dequantize(part, last, self.dtype), part.dequantize(last))

    def _launch(self, x: Tensor, part: QuantizedPart, add_to: Tensor | None) -> Tensor:
        rows = len(x)
        out = x.new_empty(rows, part.outputs) if add_to is None else add_to
        tiles = self.card.product_tiles(rows, self.dtype)
        quantized.quantized_product[triton.cdiv(part.outputs, tiles.outputs), triton.cdiv(rows, tiles.rows)](
            x=x.contiguous(),
            **_product_arguments(part, tiles),
            out=out,
            rows=rows,
            outputs=part.outputs,
            ADDS=add_to is not None,
        )
        return out

    def _launch_dequantize(self, part: QuantizedPart, rows: slice, dtype: torch.dtype) -> Tensor:
        own = range(part.outputs)[rows]
        out = torch.empty(len(own), part.inputs, dtype=dtype, device=self.device)
        tiles = self.card.product_tiles(1, self.dtype)
        quantized.dequantize[triton.cdiv(len(own), tiles.outputs), triton.cdiv(part.inputs, tiles.inputs)](
            **_arguments(part, tiles), out=out, first_row=own.start, rows=len(own)
        )
        return out

    def _check_experts(self, matrix: Matrix) -> None:
        chance = torch.Generator().manual_seed(0)
        for rows in (1, MIN_TILE * matrix.experts // 2 + 1):
            x = torch.randn(rows, matrix.parts[0].inputs, generator=chance, device="cpu").to(self.device, self.dtype)
            chosen = torch.tensor([[matrix.experts - 1, 0]], device=self.device).repeat(rows, 1)
            expected = TorchProducts(self.dtype, self.device).expert_linear(x, chosen, matrix)
            _check_close(self._launch_experts(x, chosen, matrix), expected)

    def _launch_experts(self, x: Tensor, chosen: Tensor, matrix: Matrix) -> Tensor:
        """The parts' products, side by side."""
        count = chosen.numel()
        chosen = chosen.contiguous()
        pairs = chosen.new_empty(count)
        extents = chosen.new_empty(matrix.experts, 2)
        experts.sort_pairs[(matrix.experts,)](chosen, pairs, extents, count)
        outputs = matrix.parts[0].outputs // matrix.experts
        out = x.new_empty(count, len(matrix.parts) * outputs)
        tiles = self.card.expert_tiles(triton.cdiv(count, matrix.experts), self.dtype)
        inputs: dict[Transform | None, Tensor] = {None: x.contiguous()}
        for part, columns in zip(matrix.parts, out.split(outputs, 1), strict=True):
            transform = part.transform if isinstance(part, QuantizedPart) else None
            if transform and transform not in inputs:
                inputs[transform] = self.transformed(x, transform).contiguous()
            experts.expert_product[triton.cdiv(outputs, tiles.outputs), min(count, matrix.experts)](
                inputs[transform],
                chosen,
                pairs,
                extents,
                **_product_arguments(part, tiles),
                out=columns,
                outputs=outputs,
                is_by_pair=int(count < matrix.experts),
                PAIRS_A_ROW=count // len(x),
                OUT_STRIDE=out.stride(0),
            )
        return out


def _check_close(found: Tensor, expected: Tensor) -> None:
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
    if not error <= CHECK_TOLERANCE:
        raise ValueError(f"it is off by {error:.0%}")


def _product_arguments(part: Part, tiles: ProductTiles) -> dict[str, Any]:
    """Those that both products take."""
    arguments = _arguments(part, tiles)
    bias = or_unread(part.bias, arguments["part"][0])
    return arguments | {"bias": bias, "BIAS": part.bias is not None, "TILE_ROWS": tiles.rows, "num_stages": 2}


def _arguments(part: Part, tiles: ProductTiles) -> dict[str, Any]:
    codes = part.weight if isinstance(part, Dense) else part.codes
    tensors = [or_unread(getattr(part, name, None), codes) for name in OPTIONAL_TENSORS]
    group = getattr(part, "group", part.inputs)
    return _constants(part) | {
        "part": (codes, *tensors, getattr(part, "zero", 0.0)),
        "TILE_OUTPUTS": tiles.outputs,
        "TILE_INPUTS": tiles.inputs,
        "PIECE": tiles.inputs if group == part.inputs else math.gcd(group, tiles.inputs),
        "num_warps": tiles.warps,
        "maxnreg": MAX_REGISTERS,
    }


def _constants(part: Part) -> dict[str, Any]:
    if isinstance(part, Dense):
        unused = dict.fromkeys(("GROUP", "SCALE_SPAN", "OFFSETS", "MULTIPLIERS"), 0)
        return {"INPUTS": part.inputs, "LEVELS": "floats", "BITS": BYTE_BITS, **unused}
    levels = "codes" if part.levels is None else "table"
    return {
        "INPUTS": part.inputs,
        "GROUP": part.group,
        "SCALE_SPAN": part.inputs // part.scales.shape[1],
        "BITS": part.bits,
        "LEVELS": "e4m3" if part.is_e4m3 else levels,
        "OFFSETS": part.offsets is not None,
        "MULTIPLIERS": part.scale_multipliers is not None,
    }


def _kind(part: Part) -> tuple[Any, ...]:
    return (*_constants(part).values(), part.bias is not None)


def or_unread(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A kernel takes a pointer even where a flag tells it not to read there."""
    return stand_in if tensor is None else tensor
