"""Cutting and joining rows: lists, NumPy arrays, tensors, data frames, or several of them side by side."""

import dataclasses
import sys
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np


class Columns(dict[Any, Any]):
    """Named containers with the same number of rows, batched together."""


def count(rows: Any) -> int:
    if isinstance(rows, Columns):
        counts = {count(column) for column in rows.values()}
        if len(counts) != 1:
            raise TypeError(f"the columns have different numbers of rows: {sorted(counts)}")
        return counts.pop()
    if isinstance(rows, list | tuple) or len(getattr(rows, "shape", ())):
        return len(rows)
    raise TypeError(f"rows must be a list, an array or a tensor, not {type(rows).__name__}")


def layout(rows: Any) -> Hashable:
    """Containers can be joined, and no row changed by it, if this is equal."""
    if isinstance(rows, Columns):
        return tuple((name, layout(column)) for name, column in rows.items())
    if isinstance(rows, list | tuple):
        return list
    return type(rows), tuple(rows.shape[1:]), *(str(getattr(rows, name, "")) for name in ("dtype", "dtypes", "device"))


def gather(places: Iterable[tuple[Any, int]]) -> Any:
    """A new container with the rows at these (container, index) places, in order."""
    stretches: list[list[Any]] = []
    for container, index in places:
        if stretches and stretches[-1][0] is container and stretches[-1][2] == index:
            stretches[-1][2] += 1
        else:
            stretches.append([container, index, index + 1])
    return _join(stretches)


def _join(stretches: list[list[Any]]) -> Any:
    first = stretches[0][0]
    if isinstance(first, Columns):
        return Columns({name: _join([[rows[name], *span] for rows, *span in stretches]) for name in first})
    pieces = [getattr(rows, "iloc", rows)[start:stop] for rows, start, stop in stretches]
    if isinstance(first, list | tuple):
        return [row for piece in pieces for row in piece]
    if isinstance(first, np.ndarray):
        return np.concatenate(pieces)
    return sys.modules["pandas"].concat(pieces) if hasattr(first, "iloc") else sys.modules["torch"].cat(pieces)


def same(one: Any, other: Any) -> bool:
    """Equal in type and value all the way down, so 1, 1.0 and True all differ. In doubt, no."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if dataclasses.is_dataclass(one) and hasattr(one, "__dict__"):
        return same(vars(one), vars(other))
    try:
        if hasattr(one, "shape"):
            return bool(one.shape == other.shape and one.dtype == other.dtype and (one == other).all())
        return bool(one == other)
    except Exception:
        return False
