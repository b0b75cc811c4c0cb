"""Which modules of a model get stand-ins, and putting those in their places."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from bentobelt.kernels.interface import Products
from bentobelt.models.standins import activations, experts
from bentobelt.models.standins.linear import PackedLinear, is_altered, is_conv1d, is_linear, is_sensitive
from bentobelt.models.standins.source import Source
from bentobelt.models.standins.weight import PackedMatrix, PackedWeight
from bentobelt.models.stored import MakeMatrix, StoredMatrix


class Packing:
    """Modules keep their names, and parameters that are not packed stay as they are, even on the meta device."""

    def __init__(self, source: Source, products: Products, make: MakeMatrix, device: torch.device) -> None:
        self._source = source
        self._products = products
        self._make = make
        self._device = device
        self._packed: dict[str, PackedMatrix] = {}  # by stored name, so tied weights are one matrix

    def replace_modules(self, model: nn.Module, tables: Collection[nn.Module], kept: Collection[nn.Module]) -> None:
        """`tables` are the embeddings to pack, and the heads that must be as precise. `kept` modules stay floats."""
        stand_ins: dict[nn.Module, nn.Module] = {}
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module not in stand_ins:
                is_free = module not in kept and not is_altered(module)
                stand_ins[module] = self._stand_in(name, module, module in tables) if is_free else module
            if stand_ins[module] is not module:
                model.set_submodule(name, stand_ins[module])

    def _stand_in(self, name: str, module: Any, is_table: bool) -> nn.Module:
        experts_class = experts.stand_in(module)
        if experts_class:
            return experts_class(module, name, self._source, self._products, self._make)
        if isinstance(module, nn.Embedding) and is_table:
            # It stays, since a subclass may scale or norm the rows that it looks up.
            packed = self._matrix(name, module, is_table)
            del module.weight
            module.weight = PackedWeight.of(packed)
        elif is_linear(module) and not is_sensitive(name, module):
            return PackedLinear(self._matrix(name, module, is_table), module.bias, is_conv1d(module))
        return activations.faster(module) or module

    def _matrix(self, name: str, module: Any, is_table: bool) -> PackedMatrix:
        transposed = is_conv1d(module)
        like = module.weight.T if transposed else module.weight
        outputs, inputs = like.shape
        # With the shape in its name, a matrix from the cache has that shape, whatever was done to the config.
        label = f"{self._source.stored_name(f'{name}.weight')} {outputs}x{inputs}"
        if label not in self._packed:
            read = self._source.matrix_reader(f"{name}.weight", (outputs, inputs), transposed)
            matrix = self._make(StoredMatrix(label, lambda: [read()], is_table=is_table))
            self._packed[label] = PackedMatrix(matrix, self._products, like, self._device)
        return self._packed[label]
