"""The activations, alone and as the gate of a product."""

import math
from typing import Any

from bentobelt.graph.nodes import QUICK_GELU_SLOPE
from bentobelt.kernels.cpu.isa import kernel
from bentobelt.kernels.cpu.records import GELU, GELU_TANH, QUICK_GELU, RELU, RELU2, SIGMOID, SILU
from bentobelt.kernels.cpu.scalars import exp, f32, floats

# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
ROOT_HALF = math.sqrt(0.5)
# Abramowitz and Stegun's 7.1.26: erfc(z) is exp(-z^2) times a polynomial in 1 / (1 + ERFC_P * z), within 1.5e-7.
ERFC_P = 0.3275911
ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@kernel
def activate(op: Any, first: int, last: int) -> None:
    """In place. A task is a row."""
    for row in range(first, last):
        apply(op.activation, floats(op.out + row * op.out_stride), op.width)


@kernel
def apply(activation: int, x: Any, count: int) -> None:
    if activation == GELU:
        _gelu(x, count)
    elif activation == RELU:
        for i in range(count):
            x[i] = f32(0) if x[i] < 0 else x[i]
    elif activation == RELU2:
        for i in range(count):
            x[i] *= f32(0) if x[i] < 0 else x[i]
    elif activation == SIGMOID:
        for i in range(count):
            x[i] = f32(1) / (f32(1) + exp(-x[i]))
    elif activation == GELU_TANH:
        for i in range(count):
            x[i] /= f32(1) + exp(-x[i] * (f32(GELU_LINEAR) + f32(GELU_CUBIC) * x[i] * x[i]))
    else:
        slope = f32(QUICK_GELU_SLOPE) if activation == QUICK_GELU else f32(1)
        for i in range(count):
            x[i] /= f32(1) + exp(-slope * x[i])


@kernel
def gate(activation: int, gates: Any, up: Any, count: int) -> None:
    """up *= activation(gates), for SiLU or GELU's tanh form."""
    if activation == SILU:
        for i in range(count):
            up[i] = gates[i] * up[i] / (f32(1) + exp(-gates[i]))
    else:
        for i in range(count):
            inner = gates[i] * (f32(GELU_LINEAR) + f32(GELU_CUBIC) * gates[i] * gates[i])
            up[i] = gates[i] * up[i] / (f32(1) + exp(-inner))


@kernel
def _gelu(out: Any, count: int) -> None:
    for i in range(count):
        z = abs(out[i]) * f32(ROOT_HALF)
        t = f32(1) / (f32(1) + f32(ERFC_P) * z)
        series = f32(ERFC_TERMS[0]) * t + f32(ERFC_TERMS[1])
        series = series * t + f32(ERFC_TERMS[2])
        series = series * t + f32(ERFC_TERMS[3])
        series = series * t + f32(ERFC_TERMS[4])
        tail = f32(0.5) * series * t * exp(-z * z)
        out[i] *= tail if out[i] < 0 else f32(1) - tail
