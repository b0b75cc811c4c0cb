"""A matrix that is still in its files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from bentobelt.kernels.interface import Activation, Matrix
from bentobelt.quantized import Weight


@dataclass(frozen=True)
class StoredMatrix:
    """It is read only if need be, since the cache may have it packed."""

    name: str  # no other matrix of the model has it
    read: Callable[[], list[Weight]]  # its parts, which take the same input, with their shapes checked
    bias: Tensor | None = None
    gate: Activation | None = None
    is_table: bool = False  # the embedding or the head, which are never rounded to fewer than 8 bits


MakeMatrix: TypeAlias = Callable[[StoredMatrix], Matrix]
