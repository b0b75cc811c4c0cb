"""The index of a data frame or series, which pandas aligns by. No label may lead from one caller's row to another's.

An index is either *numbered*, as pandas makes it by default, or the caller's *own*. Numbered rows are numbered anew
in a batch, and again for each caller. Own labels go through as they are.
"""

import sys
from collections.abc import Sequence
from typing import Any


def is_labelled(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return isinstance(value, (getattr(pandas, "DataFrame", ()), getattr(pandas, "Series", ())))


def is_numbered(index: Any) -> bool:
    return index.name is None and index.dtype.kind == "i" and bool(index.equals(_numbers(len(index))))


def layout(container: Any) -> tuple[Any, ...]:
    index = container.index
    column_names = list(container.columns.names) if container.ndim == 2 else None
    return is_numbered(index), index.dtype, list(index.names), column_names


def concat(pieces: list[Any]) -> Any:
    joined = sys.modules["pandas"].concat(pieces).copy()
    if is_numbered(joined.index):
        joined.index = _numbers(len(joined))
    return joined


def batch_index(joined: Any, numbered: bool) -> Any:
    """The index that the function sees. Own labels are never a RangeIndex, so that a new one can be told from them."""
    pandas = sys.modules["pandas"]
    if numbered:
        return _numbers(len(joined))
    if isinstance(joined.index, pandas.RangeIndex):
        return pandas.Index(joined.index.to_numpy(), name=joined.index.name)
    return joined.index


def clash(own_labels: list[Any], batch_size: int) -> bool:
    """Whether these repeat, or would align with a series that the function numbers from zero."""
    index = sys.modules["pandas"].Index(own_labels, dtype=object, tupleize_cols=False)
    return not index.is_unique or bool(index.isin(list(range(batch_size))).any())


def is_reordered(result: Any, given: Sequence[Any]) -> bool:
    """Whether the result has the labels of the rows, but not in their order. `given` are the indexes of the rows."""
    index = result.index
    expected = [*given, _numbers(len(index))]
    if any(index.equals(each) for each in expected):
        return False
    return any(index.names == each.names and index.isin(each).all() and each.isin(index).all() for each in expected)


def may_be_sorted(result: Any, given: Sequence[Any]) -> bool:
    """Whether the result has labels of its own in rising order, as `groupby` leaves them whatever the rows' order."""
    index = result.index
    own = [each for each in given if not _is_default(each)]
    return not _is_default(index) and index.is_monotonic_increasing and not any(index.equals(each) for each in own)


def renumbered(result: Any, places: Sequence[int]) -> Any:
    """A result with the default index gets each row's place within its call."""
    return result.set_axis(list(places), axis=0) if _is_default(result.index) else result


def _is_default(index: Any) -> bool:
    """Integers that come from the data can be 0 to n-1 too, but are no RangeIndex."""
    return isinstance(index, sys.modules["pandas"].RangeIndex) and is_numbered(index)


def _numbers(count: int) -> Any:
    return sys.modules["pandas"].RangeIndex(count)
