"""Reading rows and results as tables: containers side by side, in tuples, named tuples, dicts and dataclasses."""

import copy
import dataclasses
import functools
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Annotated, Any, NamedTuple

from adaptive_batching import containers
from adaptive_batching.containers import Stretch


class UnknownShape(TypeError):
    """The value holds no rows, or its parts hold different numbers of them."""


class Ambiguous(Exception):
    """A tuple could hold one item for each row, or several columns."""


class Columns:
    """As an annotation: whatever its length, this tuple holds columns."""


class _Leaf(Enum):
    COLUMN = 1
    NOTHING = 2  # a member that is None


@dataclass(frozen=True)
class _Branch:
    """A tuple, named tuple, dict or dataclass, without its columns."""

    kind: type
    keys: tuple[Any, ...]
    key_types: tuple[type, ...]  # since 1 == True
    members: tuple["_Branch | _Leaf", ...]
    original: Any = field(compare=False)  # for a subclass of dict, whose constructor could take anything


@dataclass(frozen=True)
class Table:
    """Containers of `count` rows each, and the structure that they came in."""

    structure: _Branch | _Leaf
    columns: list[Any]
    count: int

    @property
    def value(self) -> Any:
        return _build(self.structure, iter(self.columns))

    @property
    def layout(self) -> "Layout":
        return Layout(self.structure, [containers.layout(column) for column in self.columns])

    def row(self, place: int) -> Any:
        """The same structure, with one row in place of each column."""
        return _build(self.structure, (containers.row(column, place) for column in self.columns))

    def can_join(self, other: "Table") -> bool:
        if self.structure != other.structure:
            return False
        return list(map(containers.outline, self.columns)) == list(map(containers.outline, other.columns))


class Place(NamedTuple):
    """Where one row is."""

    table: Table
    position: int


@dataclass(frozen=True)
class Layout:
    """Tables may share a batch if this is equal."""

    structure: _Branch | _Leaf
    columns: list[tuple[Any, ...]]


def read(value: Any, annotation: Any = None, count: int | None = None) -> Table:
    """`count` is how many rows there must be, if that is known. A bare tuple of rows is read as a list."""
    columns: list[Any] = []
    structure = _read(value, annotation, count, columns)
    if structure is _Leaf.COLUMN and isinstance(value, tuple):
        columns = [list(value)]
    counts = sorted({len(column) for column in columns})
    if not counts:
        raise UnknownShape(f"there are no rows in a {type(value).__name__}")
    if count is not None and counts != [count]:
        raise UnknownShape(f"it gave {' and '.join(map(str, counts))} for {count}")
    if len(counts) > 1:
        raise UnknownShape(f"the columns have different numbers of rows: {counts}")
    return Table(structure, columns, counts[0])


def possible_counts(value: Any) -> set[int]:
    """How many rows it has, by each way in which it can be read."""
    if containers.is_container(value):
        return {len(value)}
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return {len(value)} | _counts_as_columns(value)
    try:
        return _counts_as_columns([member for _, member in _members(value)])
    except UnknownShape:
        return set()


def gather(places: Iterable[Place]) -> Table:
    """A new table, with the rows at these places of these tables, in order."""
    stretches: list[Stretch] = []
    for table, place in places:
        if stretches and stretches[-1].source is table and stretches[-1].stop == place:
            stretches[-1].stop += 1
        else:
            stretches.append(Stretch(table, place, place + 1))
    first: Table = stretches[0].source
    columns = [
        containers.join([Stretch(each.source.columns[index], each.start, each.stop) for each in stretches])
        for index in range(len(first.columns))
    ]
    return replace(first, columns=columns, count=sum(each.stop - each.start for each in stretches))


def has_any_length(annotation: Any) -> bool:
    """Whether it is tuple[A, ...], which is written for columns too, but rather means one item for each row."""
    return typing.get_origin(annotation) is tuple and ... in typing.get_args(annotation)


def annotations(owner: Callable[..., Any] | type) -> dict[str, Any]:
    """Those of a function or class. If they cannot be resolved, as for a name that is imported later, none."""
    try:
        return typing.get_type_hints(owner)
    except (NameError, TypeError, AttributeError, SyntaxError):
        return {}


_class_annotations: Callable[[type], dict[str, Any]] = functools.lru_cache(256)(annotations)


def _read(value: Any, annotation: Any, count: int | None, columns: list[Any]) -> _Branch | _Leaf:
    """Appends the value's containers to `columns`."""
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    is_plain_tuple = isinstance(value, tuple) and not hasattr(value, "_fields")
    if containers.is_container(value) or (is_plain_tuple and _holds_rows(value, annotation, count)):
        columns.append(value)
        return _Leaf.COLUMN
    if value is None:
        return _Leaf.NOTHING
    members = _members(value)
    nodes = [_read(member, _member_annotation(value, annotation, key), count, columns) for key, member in members]
    keys = tuple(key for key, _ in members)
    original = value if isinstance(value, dict) and type(value) is not dict else None
    kind = tuple if is_plain_tuple else type(value)
    return _Branch(kind, keys, tuple(map(type, keys)), tuple(nodes), original)


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, dict):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value)]
        names += [name for name in getattr(value, "__dict__", ()) if name not in names]
        return [(name, getattr(value, name)) for name in names]
    raise UnknownShape(
        "rows must be a list, an array, a tensor, a data frame or a series, or a tuple, dict or dataclass of those, "
        f"not {type(value).__name__}"
    )


def _member_annotation(value: Any, annotation: Any, key: Any) -> Any:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if isinstance(value, dict):
        if len(arguments) == 2:  # dict[Key, Value]
            return arguments[1]
        return _class_annotations(annotation).get(key) if isinstance(annotation, type) else None  # a TypedDict
    if isinstance(key, str):  # a field of a named tuple or a dataclass
        return _class_annotations(type(value)).get(key)
    if origin is tuple and not has_any_length(annotation) and key < len(arguments):
        return arguments[key]
    return None


def _holds_rows(value: tuple[Any, ...], annotation: Any, count: int | None) -> bool:
    """Whether a plain tuple has one item for each row, and not columns. Raises Ambiguous if that cannot be told."""
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin in (list, Sequence):
        return True
    if origin is Columns or (origin is tuple and arguments and ... not in arguments):
        return False
    if count is None:
        if _counts_as_columns(value):
            raise Ambiguous
        return True
    has_column = any(count in possible_counts(member) for member in value)
    # One member with an item for every row is enough: given to one caller, it would hold the others' results.
    may_hold_others = count > 1 and any(_may_span(member, count) for member in value)
    if len(value) == count and (has_column or may_hold_others):
        raise Ambiguous
    return not has_column


def _may_span(value: Any, count: int) -> bool:
    """Whether it, or any part of it, could have an item for each row, even in a container that we cannot cut."""
    if isinstance(value, str | bytes):
        return False
    with suppress(TypeError):  # it has no length
        if isinstance(value, Iterator) or len(value) == count:
            return True
    try:
        return any(_may_span(member, count) for _, member in _members(value))
    except UnknownShape:
        return False


def _counts_as_columns(members: Sequence[Any]) -> set[int]:
    counts = [possible_counts(member) for member in members if member is not None]
    return set.intersection(*counts) if counts else set()


def _build(node: _Branch | _Leaf, columns: Iterator[Any]) -> Any:
    if isinstance(node, _Leaf):
        return next(columns) if node is _Leaf.COLUMN else None
    values = [_build(member, columns) for member in node.members]
    if issubclass(node.kind, tuple):
        return tuple.__new__(node.kind, values)
    if issubclass(node.kind, dict):
        built = {} if node.original is None else copy.copy(node.original)
        for key, value in zip(node.keys, values, strict=True):
            built[key] = value
        return built
    instance: Any = object.__new__(node.kind)  # its __post_init__ has already done its work on these values
    for key, value in zip(node.keys, values, strict=True):
        object.__setattr__(instance, key, value)
    return instance
