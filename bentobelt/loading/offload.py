"""Which layers' weights stay in RAM, where a model is larger than its GPU."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Module
from bentobelt.graph.program import Program
from bentobelt.machine import in_words

LAYER = re.compile(r".*\blayers\.\d+(?=\.)")


class Offloadable(NamedTuple):
    """Of a model with experts, only those: a token reads few of them. Of any other, all of a layer's large matrices."""

    layers: list[list[Module]]
    are_experts: bool

    @classmethod
    def of(cls, programs: Iterable[Program]) -> "Offloadable":
        values = [value for program in programs for value in program.values]
        products = [value for value in values if isinstance(value, nodes.Linear | nodes.ExpertLinear)]
        routed = [value for value in products if getattr(value.inputs[-1], "router", None)]
        by_layer = defaultdict(list)
        for module in dict.fromkeys(module for value in routed or products for module in value.modules):
            if (layer := LAYER.match(module.name)) and not module.is_exact:
                by_layer[layer[0]].append(module)
        return cls(list(by_layer.values()), bool(routed))

    def modules(self, count: int) -> list[Module]:
        """Of the first layers."""
        return [module for layer in self.layers[:count] for module in layer]


class Offload(NamedTuple):
    """Of the first `layers`, out of `all_layers`."""

    layers: int
    all_layers: int
    are_experts: bool
    modules: frozenset[str]
    host_bytes: int
    device_bytes: int  # of the other weights

    def __str__(self) -> str:
        what = "experts" if self.are_experts else "matrices"
        return (
            f"the {what} of its first {self.layers} of {self.all_layers} layers are in RAM "
            f"({in_words(self.host_bytes)}), where the CPU multiplies them. Its other weights "
            f"({in_words(self.device_bytes)}) and its cache are on the GPU"
        )
