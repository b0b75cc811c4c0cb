"""The matrix product in plain PyTorch. Quantized weights are dequantized a few rows at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.graph.nodes import QUICK_GELU_SLOPE, Activation
from bentobelt.kernels.reference.matrices import Dense, Matrix, Part, QuantizedPart, keep, results_dtype, rows_of
from bentobelt.quantized import Transform, Weight

WIDENED_WEIGHTS = 2**24  # at a time
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
    "sigmoid": torch.sigmoid,
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
}


class TorchProducts:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def matrix(
        self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None, experts: int = 0
    ) -> Matrix:
        return Matrix(keep(parts, bias, self.dtype, self.device, joins=not experts), gate, experts)

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x.to(results_dtype(self.dtype, self.device)), matrix)

    def lookup(self, tokens: Tensor, table: Matrix) -> Tensor:
        (part,) = table.parts
        if isinstance(part, Dense):
            rows = functional.embedding(tokens, part.weight)
        else:
            rows = part.dequantize(tokens)
            if part.transform:
                rows = part.transform.fold(rows)
        return rows.to(results_dtype(self.dtype, self.device))

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        """In the dtype of `x`. With `add_to`, the product is added to that in place."""
        inputs: dict[Transform | None, Tensor] = {None: x}
        if len(matrix.parts) == 1 and not matrix.gate:
            return self._product(inputs, matrix.parts[0], add_to)
        products = [self._product(inputs, part) for part in matrix.parts]
        out = products[0] if len(products) == 1 else torch.cat(products, 1)
        if matrix.gate:
            out = self.gated(out, matrix.gate)
        return out if add_to is None else add_to.add_(out)

    def expert_linear(self, x: Tensor, chosen: Tensor, matrix: Matrix) -> Tensor:
        """x is [rows, inputs] or [pairs, inputs], and `chosen` is [rows, top_k]. It gives [pairs, outputs]."""
        pairs = x.repeat_interleave(chosen.shape[1], 0) if len(x) == len(chosen) else x
        out = x.new_empty(len(pairs), matrix.parts[0].outputs // matrix.experts)
        for expert in chosen.unique().tolist():
            own = chosen.flatten() == expert
            rows = slice(expert * out.shape[1], (expert + 1) * out.shape[1])
            out[own] = self.linear(pairs[own], Matrix([rows_of(part, rows) for part in matrix.parts], matrix.gate))
        return out

    def gated(self, both: Tensor, activation: Activation) -> Tensor:
        gate, up = both.chunk(2, -1)
        return ACTIVATIONS[activation](gate) * up

    def transformed(self, x: Tensor, transform: Transform) -> Tensor:
        return transform.apply(x.float()).to(x.dtype)

    def dequantized(self, part: QuantizedPart, rows: slice, dtype: torch.dtype) -> Tensor:
        return part.dequantize(rows).to(dtype)

    def quantized_product(self, x: Tensor, part: QuantizedPart, add_to: Tensor | None) -> Tensor:
        """`x` is already transformed."""
        out = x.new_empty(len(x), part.outputs)
        step = max(1, WIDENED_WEIGHTS // part.inputs)
        for first in range(0, part.outputs, step):
            rows = slice(first, first + step)
            out[:, rows] = functional.linear(x, self.dequantized(part, rows, x.dtype))
        if part.bias is not None:
            out += part.bias
        return out if add_to is None else add_to.add_(out)

    def _product(self, inputs: dict[Transform | None, Tensor], part: Part, add_to: Tensor | None = None) -> Tensor:
        """`inputs` keeps the input under each transform, for the parts that follow."""
        x = inputs[None]
        if isinstance(part, Dense):
            return _dense_product(x, part, add_to)
        if part.transform and part.transform not in inputs:
            inputs[part.transform] = self.transformed(x, part.transform)
        return self.quantized_product(inputs[part.transform], part, add_to)


def _dense_product(x: Tensor, part: Dense, add_to: Tensor | None) -> Tensor:
    weight = part.weight.to(x.dtype)
    bias = None if part.bias is None else part.bias.to(x.dtype)
    if add_to is None:
        return functional.linear(x, weight, bias)
    if bias is not None:
        add_to += bias
    return add_to.addmm_(x, weight.T)
