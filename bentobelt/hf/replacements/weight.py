"""A packed matrix that a model's code can take for the tensor that it replaces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.interface import Backend, Matrix


class PackedMatrix:
    """[outputs, inputs], on the kernels until some code asks for its numbers.

    From then on it is floats, for the products too, since that code may change them in place.
    """

    def __init__(self, matrix: Matrix, backend: Backend, like: Tensor, device: torch.device) -> None:
        self.outputs = like.shape[0]
        self.inputs = like.shape[1]
        self.dtype = like.dtype
        self.device = device
        self._matrix = matrix
        self._backend = backend
        self._floats: Tensor | None = None

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._floats is not None:
            return functional.linear(x, self._floats, bias)
        out = multiply(self._backend, x, self._matrix, self.inputs)
        return out if bias is None else out.add_(bias)

    def rows(self, indices: Tensor) -> Tensor:
        if self._floats is not None:
            return functional.embedding(indices, self._floats)
        rows = self._backend.lookup(indices.reshape(-1), self._matrix)
        return rows.to(self.dtype).reshape(*indices.shape, self.inputs)

    def floats(self) -> Tensor:
        if self._floats is None:
            with torch.inference_mode(False):  # or only code in that mode could change them
                self._floats = self.rows(torch.arange(self.outputs, device=self.device)).clone()
        return self._floats


def multiply(backend: Backend, x: Tensor, matrix: Matrix, inputs: int) -> Tensor:
    """[..., inputs] to [..., outputs]."""
    *leading, width = x.shape
    if width != inputs:  # the kernels trust shapes
        raise ValueError(f"a matrix with {inputs} inputs cannot multiply rows of {width}")
    out = backend.multiply(x.reshape(-1, inputs), matrix)
    if out.dtype != x.dtype:
        out = out.to(x.dtype)
    return out.reshape(*leading, out.shape[1])


class PackedWeight(Tensor):
    """Has a weight's shape, dtype and device, and no memory. Every torch function gives what the weight would."""

    packed: PackedMatrix
    transposed: bool

    @staticmethod
    def of(packed: PackedMatrix, transposed: bool = False) -> "PackedWeight":
        # Code that gets past `__torch_function__` meets NaN, which no one takes for an answer.
        nothing = torch.full((), torch.nan, dtype=packed.dtype, device=packed.device)
        nothing = nothing.expand(packed.outputs, packed.inputs)
        weight = (nothing.T if transposed else nothing).as_subclass(PackedWeight)
        weight.packed = packed
        weight.transposed = transposed
        return weight

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        result = _SHORTCUTS[func](*args, **kwargs) if func in _SHORTCUTS else None
        if result is None:
            result = func(*_unpacked(args), **{name: _unpacked(value) for name, value in kwargs.items()})
        return result


def _unpacked(value: Any) -> Any:
    if isinstance(value, PackedWeight):
        floats = value.packed.floats()
        return floats.T if value.transposed else floats
    if type(value) in (list, tuple):
        return type(value)(_unpacked(item) for item in value)
    return value


def _matrix_of(weight: Tensor) -> PackedMatrix | None:
    return weight.packed if isinstance(weight, PackedWeight) and not weight.transposed else None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    packed = _matrix_of(weight)
    return packed.linear(_unpacked(input), bias) if packed else None


def _embedding(input: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> Tensor | None:
    packed = _matrix_of(weight)
    return packed.rows(input) if packed and max_norm is None else None


def _item(weight: Tensor, index: Any) -> Tensor | None:
    """Some models read the row of their padding token."""
    packed = _matrix_of(weight)
    row, *rest = index if isinstance(index, tuple) and index else (index,)
    if packed and type(row) is int and 0 <= row < packed.outputs:
        return packed.rows(torch.tensor(row, device=packed.device))[tuple(rest)]
    return None


# What needs no numbers, and what the kernels do. A shortcut returns None where it does not apply.
_PROPERTIES = ("dtype", "device", "shape", "ndim", "layout", "is_cuda", "is_cpu", "is_meta", "requires_grad")
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size, Tensor.is_floating_point),
}
_SHORTCUTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    Tensor.__getitem__: _item,
}
