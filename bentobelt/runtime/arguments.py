"""A batched method's arguments as rows and options, and back."""

import inspect
from collections.abc import Mapping
from typing import Any

from adaptive_batching.rows import Columns, annotations
from bentobelt.runtime.runnable import Method


class Arguments:
    """The rows are one argument as it is, or a tuple of several."""

    def __init__(self, method: Method) -> None:
        self._signature = inspect.signature(method.function)
        self._self_name, first, *_ = self._signature.parameters
        self._names = tuple(method.rows) or (first,)
        annotated = annotations(method.function)
        hints = tuple(annotated.get(name) for name in self._names)
        self.rows_annotation: Any = tuple[hints] if len(hints) > 1 else hints[0]  # type: ignore[valid-type]
        self.result_annotation: Any = annotated.get("return")

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The rows, and the options. Raises TypeError for arguments that the method does not take."""
        options = self._by_name(args, kwargs)
        rows = tuple(options.pop(name) for name in self._names)
        return rows if len(rows) > 1 else rows[0], options

    def bind(self, instance: Any, rows: Any, options: Mapping[str, Any]) -> inspect.BoundArguments:
        bound = self._signature.bind_partial()
        bound.arguments.update({self._self_name: instance, **options, **self._rows_by_name(rows)})
        return bound

    def to_rows(self, results: Any) -> Any:
        """The method's results, as the batcher is to cut them."""
        return results

    def from_rows(self, results: Any) -> Any:
        """A call's share of the results, as its caller is to get it."""
        return results

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(None, *args, **kwargs)
        bound.apply_defaults()
        return {name: value for name, value in bound.arguments.items() if name != self._self_name}

    def _rows_by_name(self, rows: Any) -> Mapping[str, Any]:
        return dict(zip(self._names, rows if len(self._names) > 1 else [rows], strict=True))


class LegacyArguments(Arguments):
    """As BentoML's runners had it: every list and array is rows, along `batch_dim`, and a tuple holds columns."""

    def __init__(self, method: Method, axes: tuple[int, int]) -> None:
        super().__init__(method)
        self._input_axis, self._output_axis = axes
        self.rows_annotation = dict[str, list]  # type: ignore[type-arg]
        self.result_annotation = Columns

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        options = self._by_name(args, kwargs)
        rows = {}
        for name, value in list(options.items()):
            if name in self._names or isinstance(value, list) or len(getattr(value, "shape", ())) > self._input_axis:
                rows[name] = _swap(options.pop(name), self._input_axis)
        return rows, options

    def to_rows(self, results: Any) -> Any:
        if isinstance(results, tuple):
            return tuple(_swap(each, self._output_axis) for each in results)
        return _swap(results, self._output_axis)

    def from_rows(self, results: Any) -> Any:
        is_empty_list = isinstance(results, list) and not results  # as a call with no rows gets
        return results if is_empty_list else self.to_rows(results)

    def _rows_by_name(self, rows: Any) -> Mapping[str, Any]:
        return {name: _swap(column, self._input_axis) for name, column in rows.items()}


def _swap(rows: Any, axis: int) -> Any:
    """Between a legacy method's batch axis and the first."""
    if not axis:
        return rows
    if not hasattr(rows, "swapaxes") or rows.ndim <= axis:
        raise TypeError(f"batch_dim is {axis}, but this {type(rows).__name__} has no such axis")
    return rows.swapaxes(0, axis)
