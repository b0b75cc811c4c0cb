"""transformers' activations that are one of ours under another name."""

from torch import nn
from transformers import activations

from bentobelt.graph.nodes import Activation

# Each of these takes eight or so passes over its input, where torch's own takes one.
SPELLED_OUT_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.AccurateGELUActivation)
KERNEL_ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    **dict.fromkeys(SPELLED_OUT_GELUS, "gelu_tanh"),
}


def kernel_activation(activation: object) -> Activation | None:
    return KERNEL_ACTIVATIONS.get(type(activation))


def faster(module: nn.Module) -> nn.Module | None:
    return nn.GELU(approximate="tanh") if type(module) in SPELLED_OUT_GELUS else None
