"""A batched method's arguments as rows and options, and back."""

import inspect
from collections.abc import Mapping
from typing import Any

from adaptive_batching.rows import Columns, annotations
from bentobelt.runtime.declaration import BatchAxes, Method


class Arguments:
    """The rows are one argument as it is, or a tuple of several."""

    def __init__(self, method: Method) -> None:
        self._signature = inspect.signature(method.function)
        parameters = list(self._signature.parameters)
        self._self_name = parameters[0]
        self._row_names = tuple(method.rows) or (parameters[1],)
        self.rows_name = self._row_names[0]
        annotated = annotations(method.function)
        hints = tuple(annotated.get(name) for name in self._row_names)
        self.rows_annotation: Any = hints[0]
        if len(hints) > 1:
            self.rows_annotation = tuple[hints]  # type: ignore[valid-type]
        self.result_annotation: Any = annotated.get("return")

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The rows, and the options. Raises TypeError for arguments that the method does not take."""
        options = self._by_name(args, kwargs)
        columns = tuple(options.pop(name) for name in self._row_names)
        rows = columns if len(columns) > 1 else columns[0]
        return rows, options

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
        columns = rows if len(self._row_names) > 1 else [rows]
        return dict(zip(self._row_names, columns, strict=True))


class LegacyArguments(Arguments):
    """As BentoML's runners had it: every list and array is rows, along `batch_dim`, and a tuple holds columns."""

    def __init__(self, method: Method, axes: BatchAxes) -> None:
        super().__init__(method)
        self._axes = axes
        self.rows_annotation = dict[str, list]  # type: ignore[type-arg]
        self.result_annotation = Columns

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        options = self._by_name(args, kwargs)
        rows = {}
        for name, value in list(options.items()):
            if name in self._row_names or self._holds_rows(value):
                rows[name] = _swap(options.pop(name), self._axes.inputs)
        return rows, options

    def to_rows(self, results: Any) -> Any:
        if isinstance(results, tuple):
            return tuple(_swap(column, self._axes.outputs) for column in results)
        return _swap(results, self._axes.outputs)

    def from_rows(self, results: Any) -> Any:
        if isinstance(results, list) and not results:  # as a call with no rows gets
            return results
        return self.to_rows(results)  # a swap undoes itself

    def _holds_rows(self, value: Any) -> bool:
        dimensions = len(getattr(value, "shape", ()))
        return isinstance(value, list) or dimensions > self._axes.inputs

    def _rows_by_name(self, rows: Any) -> Mapping[str, Any]:
        return {name: _swap(column, self._axes.inputs) for name, column in rows.items()}


def arguments_of(method: Method) -> Arguments:
    if method.legacy_axes:
        return LegacyArguments(method, method.legacy_axes)
    return Arguments(method)


def _swap(rows: Any, axis: int) -> Any:
    """Between a legacy method's batch axis and the first."""
    if axis == 0:
        return rows
    if not hasattr(rows, "swapaxes") or rows.ndim <= axis:
        raise TypeError(f"batch_dim is {axis}, but this {type(rows).__name__} has no such axis")
    return rows.swapaxes(0, axis)
