"""The replacement for `nn.Linear`, and for transformers' `Conv1D`."""

from typing import Any

from torch import Tensor, nn

from bentobelt.hf.replacements.weight import PackedMatrix, PackedWeight

# Routers, whose rounding would choose other experts, and what sets the step of a recurrence. All of them are small.
SENSITIVE_NAMES = frozenset({"gate", "router", "shared_expert_gate", "dt_proj", "x_proj"})
MIN_WIDTH = 16  # a narrower matrix would be mostly padding
SAME_AS_LINEAR = ("FalconLinear",)  # any other subclass may compute something else


class PackedLinear(nn.Linear):
    """Its `weight` is no parameter, so `Module.to` and `state_dict` pass it by."""

    def __init__(self, packed: PackedMatrix, bias: nn.Parameter | None, transposed: bool = False) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a weight
        self.in_features = packed.inputs
        self.out_features = packed.outputs
        self.weight = PackedWeight.of(packed, transposed)
        self.register_parameter("bias", bias)
        self._packed = packed

    def forward(self, input: Tensor) -> Tensor:
        return self._packed.linear(input, self.bias)


def is_conv1d(module: nn.Module) -> bool:
    """By its name, since a model of the user's own may do without transformers."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_conv1d(module) or type(module).__name__ in SAME_AS_LINEAR


def is_sensitive(name: str, module: Any) -> bool:
    return min(module.weight.shape) < MIN_WIDTH or not SENSITIVE_NAMES.isdisjoint(name.split(".")[-2:])


def is_altered(module: nn.Module) -> bool:
    """Whether it does more than its class says."""
    return bool("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)
