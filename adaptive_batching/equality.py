"""Whether two calls have the same options, and rows alike."""

import dataclasses
from typing import Any

import numpy as np

from adaptive_batching.containers import is_tensor
from adaptive_batching.rows import Layout


def same(one: Any, other: Any) -> bool:
    """Equal in type and value all the way down, so 1, 1.0 and True all differ. In doubt, no."""
    try:
        return _same(one, other)
    except Exception:  # such as a frame, whose comparison has no truth value
        return False


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Layout):
        return bool(one == other)
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, set | frozenset):
        return same(list(one), list(other))
    if dataclasses.is_dataclass(one):
        fields = all(same(getattr(one, each.name), getattr(other, each.name)) for each in dataclasses.fields(one))
        return fields and same(getattr(one, "__dict__", None), getattr(other, "__dict__", None))
    if isinstance(one, np.ma.MaskedArray):
        return same((one.data, one.mask), (other.data, other.mask))
    if isinstance(one, np.ndarray | np.generic) or is_tensor(one):
        return one.shape == other.shape and one.dtype == other.dtype and bool((one == other).all())
    return bool(one == other)
