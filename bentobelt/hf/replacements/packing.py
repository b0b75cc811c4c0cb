"""Which modules of a model are replaced, and by what."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from bentobelt.checkpoints.source import Source
from bentobelt.hf.replacements import activations, experts, replace_modules
from bentobelt.hf.replacements.linear import PackedLinear, is_altered, is_conv1d, is_linear, is_sensitive
from bentobelt.hf.replacements.weight import PackedMatrix, PackedWeight
from bentobelt.kernels.interface import Backend
from bentobelt.kernels.stored import MakeMatrix, StoredMatrix


class Packing:
    """Modules keep their names, and parameters that are not packed stay as they are, even on the meta device."""

    def __init__(self, source: Source, backend: Backend, make: MakeMatrix, device: torch.device) -> None:
        self._source = source
        self._backend = backend
        self._make = make
        self._device = device
        self._packed: dict[str, PackedMatrix] = {}  # by stored name, so tied weights are one matrix

    def replace_modules(self, model: nn.Module, tables: Collection[nn.Module], kept: Collection[nn.Module]) -> None:
        """`tables` are the embeddings to pack, and the heads that must be as precise. `kept` modules stay floats."""

        def replacement_for(name: str, module: nn.Module) -> nn.Module:
            return module if module in kept or is_altered(module) else self._replacement(name, module, module in tables)

        replace_modules(model, replacement_for)

    def _replacement(self, name: str, module: Any, is_table: bool) -> nn.Module:
        experts_class = experts.replacement_class(module)
        if experts_class:
            return experts_class(module, name, self._source, self._backend, self._make)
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
            self._packed[label] = PackedMatrix(matrix, self._backend, like, self._device)
        return self._packed[label]
