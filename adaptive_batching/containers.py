"""The things that hold rows: lists, tuples, NumPy arrays, tensors, data frames and series.

torch and pandas are never imported here. Whoever has one of their objects has imported them.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptive_batching import labels


@dataclass
class Stretch:
    """source[start:stop], by position."""

    source: Any
    start: int
    stop: int


def is_container(value: Any) -> bool:
    """Tuples are left out, since one may also hold containers side by side."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return bool(value.ndim > 0)
    return isinstance(value, list) or labels.is_labelled(value)


def outline(container: Any) -> tuple[Any, ...]:
    """Containers can be joined if this is equal, though their values may be converted."""
    if isinstance(container, list | tuple):
        return (list,)
    if labels.is_labelled(container):
        names = list(container.columns) if container.ndim == 2 else container.name
        return type(container), names
    return type(container), tuple(container.shape[1:])


def layout(container: Any) -> tuple[Any, ...]:
    """Containers can be joined, and nothing that a function sees of a row be changed by it, if this is equal."""
    if isinstance(container, list | tuple):
        return (type(container),)
    if isinstance(container, np.ndarray):
        return outline(container), container.dtype
    if is_tensor(container):
        return outline(container), container.dtype, container.device, container.layout
    dtypes = list(container.dtypes) if container.ndim == 2 else [container.dtype]
    # Categoricals are equal whatever the order of their categories, which decides their codes.
    categories = [list(getattr(dtype, "categories", ())) for dtype in dtypes]
    return outline(container), dtypes, categories, container.attrs, labels.layout(container)


def row(container: Any, place: int) -> Any:
    return container.iloc[place] if labels.is_labelled(container) else container[place]


def join(stretches: list[Stretch]) -> Any:
    """A new container, which shares no buffer with its sources."""
    first = stretches[0].source
    if labels.is_labelled(first):
        return labels.concat([each.source.iloc[each.start : each.stop] for each in stretches])
    pieces = [each.source[each.start : each.stop] for each in stretches]
    if isinstance(first, list | tuple):
        rows = [value for piece in pieces for value in piece]
        return tuple(rows) if isinstance(first, tuple) else rows
    if isinstance(first, np.ma.MaskedArray):
        return np.ma.concatenate(pieces)  # type: ignore[no-untyped-call]
    if isinstance(first, np.ndarray):
        return np.concatenate(pieces)
    return sys.modules["torch"].cat(pieces)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
