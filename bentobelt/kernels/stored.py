"""A matrix that is still in its files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from bentobelt.graph.nodes import Activation
from bentobelt.kernels.interface import Backend, Matrix
from bentobelt.quantized import Weight


@dataclass(frozen=True)
class StoredMatrix:
    """It is read only if need be, since the cache may have it packed."""

    name: str  # no other matrix of the model has it
    read: Callable[[], list[Weight]]  # its parts, which take the same input, with their shapes checked
    bias: Tensor | None = None
    gate: Activation | None = None
    is_table: bool = False  # the embedding or the head, which are never rounded to fewer than 8 bits
    is_exact: bool = False  # it is never rounded
    experts: int = 0  # in each part, if those are stacks


MakeMatrix: TypeAlias = Callable[[StoredMatrix], Matrix]


def as_stored(backend: Backend) -> MakeMatrix:
    """With no rounding, and no cache."""
    return lambda stored: backend.matrix(*stored.read(), bias=stored.bias, gate=stored.gate, experts=stored.experts)


def gate_and_up(parts: list[Weight]) -> list[Weight]:
    """The two parts of a matrix with a gate, which may be stored as one."""
    half = parts[0].shape[0] // 2
    return parts if len(parts) > 1 else [parts[0][:half], parts[0][half:]]
