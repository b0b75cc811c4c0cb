"""A model's weights by the model's own names, with their shapes checked."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor

from bentobelt.checkpoints.weights import Weights
from bentobelt.errors import Unsupported
from bentobelt.quantized import Quantized, Weight

STACKS_IN_USE = 2  # an expert's two matrices are read in turn

Found = TypeVar("Found", bound=Weight)


class Unmapped(Unsupported):
    """The files do not hold a weight as we look for it. transformers may know another way to read them."""


class Source:
    def __init__(self, weights: Weights, stored_names: Mapping[str, str]) -> None:
        """`stored_names` go from the model's names to those in `weights`. Tied weights have the same one."""
        self._weights = weights
        self._stored_names = stored_names
        self._get_stack = functools.lru_cache(STACKS_IN_USE)(weights.get)

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def stored_name(self, name: str) -> str:
        if name not in self._stored_names:
            raise Unmapped(f"its files lack the weight {name}")
        return self._stored_names[name]

    def floats(self, name: str, shape: Sequence[int], transposed: bool = False) -> Tensor:
        """`transposed` says that the shape is [inputs, outputs], as that of a `Quantized` never is."""
        stored_name = self.stored_name(name)
        weight = self._weights.get(stored_name)
        if isinstance(weight, Quantized):
            weight = weight.dequantize().T if transposed else weight.dequantize()
        return _checked(weight, stored_name, shape)

    def matrix_reader(self, name: str, shape: Sequence[int], transposed: bool = False) -> Callable[[], Weight]:
        """It gives `shape`, [outputs, inputs]. `transposed` says that floats are stored the other way round."""
        stored_name = self.stored_name(name)

        def read() -> Weight:
            weight = self._weights.get(stored_name)
            if isinstance(weight, Quantized):
                return _checked(weight, stored_name, shape)
            if transposed:
                return _checked_floats(weight, stored_name, shape[::-1]).T.contiguous()
            return _checked_floats(weight, stored_name, shape)

        return read

    def stack(self, name: str, shape: Sequence[int]) -> Tensor:
        """Floats. The last ones that were asked for are not read again."""
        stored_name = self.stored_name(name)
        return _checked_floats(self._get_stack(stored_name), stored_name, shape)

    def stack_shape(self, name: str) -> tuple[int, ...]:
        weight = self._get_stack(self.stored_name(name))
        return () if weight is None else tuple(weight.shape)

    def expert_reader(self, name: str, shape: Sequence[int], index: int, transposed: bool) -> Callable[[], Weight]:
        """It gives one matrix, as [outputs, inputs], of floats that are stacked to `shape`."""
        self.stored_name(name)

        def read() -> Weight:
            matrix = self.stack(name, shape)[index]
            return matrix.T.contiguous() if transposed else matrix

        return read


def _checked(weight: Found | None, name: str, shape: Sequence[int]) -> Found:
    if weight is None or list(weight.shape) != list(shape):
        raise Unsupported(f"its files have no {name} of shape {list(shape)}")
    return weight


def _checked_floats(weight: Weight | None, name: str, shape: Sequence[int]) -> Tensor:
    """Integers or 8-bit floats would be codes, whose scales we do not have."""
    weight = _checked(weight, name, shape)
    if isinstance(weight, Quantized) or not weight.is_floating_point() or weight.element_size() == 1:
        raise Unsupported(f"its {name} is quantized in a way that its config does not describe")
    return weight
