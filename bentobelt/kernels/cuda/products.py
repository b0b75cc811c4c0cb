"""The matrix product on a GPU."""

import math
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from bentobelt.graph.nodes import Activation
from bentobelt.kernels.cuda import experts, fused, quantized
from bentobelt.kernels.reference.matrices import Dense, Matrix, Part, QuantizedPart
from bentobelt.kernels.reference.products import TorchProducts
from bentobelt.kernels.self_check import passes
from bentobelt.quantized import Transform, Weight

GATE_COLUMNS = 1024
MAX_QUANTIZED_ROWS = 512  # more share one widening of the weights, and cuBLAS multiplies them
FEW_ROWS = 16  # these get narrow tiles, so that every multiprocessor has weights to read
TILE_INPUTS = 128
CHECK_TOLERANCE = 0.02  # of the product's length
OPTIONAL_TENSORS = ("scales", "offsets", "scale_multipliers", "offset_multipliers", "levels", "bias")


class TritonProducts(TorchProducts):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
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
        if 0 < len(x) <= MAX_QUANTIZED_ROWS and self._kernel_works[_kind(part)]:
            return _launch(x, part, add_to)
        return super().quantized_product(x, part, add_to)

    def _check(self, part: QuantizedPart) -> None:
        chance = torch.Generator().manual_seed(0)
        for rows in (1, FEW_ROWS + 1):
            x = torch.randn(rows, part.inputs, generator=chance, device="cpu").to(self.device, self.dtype)
            _check_close(_launch(x, part, None), super().quantized_product(x, part, None))

    def _check_experts(self, matrix: Matrix) -> None:
        chance = torch.Generator().manual_seed(0)
        for rows in (1, FEW_ROWS * matrix.experts // 2 + 1):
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
        tile = FEW_ROWS if count <= FEW_ROWS * matrix.experts else 64
        inputs: dict[Transform | None, Tensor] = {None: x.contiguous()}
        for part, columns in zip(matrix.parts, out.split(outputs, 1), strict=True):
            transform = part.transform if isinstance(part, QuantizedPart) else None
            if transform and transform not in inputs:
                inputs[transform] = self.transformed(x, transform).contiguous()
            experts.expert_product[triton.cdiv(outputs, tile), min(count, matrix.experts)](
                inputs[transform],
                chosen,
                pairs,
                extents,
                **_arguments(part),
                out=columns,
                outputs=outputs,
                is_by_pair=int(count < matrix.experts),
                PAIRS_A_ROW=count // len(x),
                OUT_STRIDE=out.stride(0),
                TILE_ROWS=tile,
                TILE_OUTPUTS=tile,
            )
        return out


def _check_close(found: Tensor, expected: Tensor) -> None:
    error = (found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
    if not error <= CHECK_TOLERANCE:
        raise ValueError(f"it is off by {error:.0%}")


def _launch(x: Tensor, part: QuantizedPart, add_to: Tensor | None) -> Tensor:
    rows = len(x)
    out = x.new_empty(rows, part.outputs) if add_to is None else add_to
    tile = FEW_ROWS if rows <= FEW_ROWS else 64
    quantized.quantized_product[triton.cdiv(part.outputs, tile), triton.cdiv(rows, tile)](
        x=x.contiguous(),
        **_arguments(part),
        out=out,
        rows=rows,
        outputs=part.outputs,
        ADDS=add_to is not None,
        TILE_ROWS=tile,
        TILE_OUTPUTS=tile,
    )
    return out


def _arguments(part: Part) -> dict[str, Any]:
    """Those that both kernels take."""
    codes = part.weight if isinstance(part, Dense) else part.codes
    tensors = {name: or_unread(getattr(part, name, None), codes) for name in OPTIONAL_TENSORS}
    fixed = {"zero": getattr(part, "zero", 0.0), "TILE_INPUTS": TILE_INPUTS, "num_stages": 2}
    return {"codes": codes, **tensors, **_constants(part), **fixed}


def _constants(part: Part) -> dict[str, Any]:
    if isinstance(part, Dense):
        unused = dict.fromkeys(("GROUP", "SCALE_SPAN", "NIBBLES", "OFFSETS", "MULTIPLIERS", "PIECE"), 0)
        return {"INPUTS": part.inputs, "LEVELS": "floats", "BIAS": part.bias is not None, **unused}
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


def _kind(part: Part) -> tuple[Any, ...]:
    return tuple(_constants(part).values())


def or_unread(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A kernel takes a pointer even where a flag tells it not to read there."""
    return stand_in if tensor is None else tensor
