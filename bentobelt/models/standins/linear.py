"""The stand-in for `nn.Linear`, and for transformers' `Conv1D`."""

from torch import Tensor, nn

from bentobelt.models.standins.weight import PackedMatrix, PackedWeight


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
