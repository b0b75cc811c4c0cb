"""Reading arguments that are written as one parameter after another, into JSON."""

import json
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import regex

from bentobelt.conversation import schemas
from bentobelt.conversation.messages import Json
from bentobelt.conversation.reading.scanner import Reading, Scanner, Sink
from bentobelt.conversation.syntax import FREE_KEY, Parameters, split_closing

BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, divisor: value % divisor == 0,
}


class ParameterReader:
    """For one tool. Where a raw 3 could be a string or a number, its schema decides."""

    def __init__(self, syntax: Parameters, schema: Json) -> None:
        self._syntax = syntax
        self._branches: dict[str, list[Json]] = {}  # by key
        self._other_branches: list[Json] = []  # of the keys that the schema does not name
        for branch in schemas.branches(schema, schema):
            if branch["type"] == "object":
                self._other_branches += schemas.branches(branch.get("additionalProperties", True), schema)
                for key, member in schemas.members(branch).items():
                    self._branches.setdefault(key, []).extend(schemas.branches(member, schema))
        keys = "|".join([*map(regex.escape, self._branches), FREE_KEY])
        followers = _any_of(frame.opening[:1] for frame in syntax.frames.values())
        self._key = f"{regex.escape(syntax.opening)}(?P<key>{keys})(?={followers})"

    def read(self, scanner: Scanner, sink: Sink) -> Reading[bool]:
        """Returns whether the arguments were whole."""
        sink("{")
        separator = ""
        comma = ""
        while found := (yield from scanner.expect({"key": regex.compile(separator + self._key)})):
            key = found.match["key"]
            sink(f"{comma}{_dumps(key)}: ")
            if not (yield from self._value(scanner, key, sink)):
                return False
            separator = regex.escape(self._syntax.separator)
            comma = ", "
        if scanner.ran_out:
            return False
        sink("}")
        return True

    def _value(self, scanner: Scanner, key: str, sink: Sink) -> Reading[bool]:
        syntax = self._syntax
        openings = {kind: _literal(syntax.frame(kind, key).opening) for kind in schemas.KINDS}
        found = yield from scanner.expect(openings)
        if found is None:
            return False
        closing = syntax.frame(found.cue, key).closing
        branches = self._branches.get(key, self._other_branches)
        kinds = {found.cue} if syntax.is_typed else {branch["type"] for branch in branches}

        pieces: list[str] = []
        if syntax.quoted or "string" not in kinds:
            if not (yield from scanner.value(syntax.notation, pieces.append)):
                return False
            sink(syntax.notation.to_json("".join(pieces)))
            return (yield from scanner.expect({"closing": _literal(closing)})) is not None
        if syntax.wrapping and (yield from scanner.expect({"wrapping": _literal(syntax.wrapping.opening)})):
            return (yield from _string(scanner, closing, sink, syntax.wrapping.closing))
        if kinds == {"string"}:
            return (yield from _string(scanner, closing, sink))
        if not (yield from _raw(scanner, closing, pieces.append)):
            return False
        sink(self._string_or_other("".join(pieces), branches))
        return True

    def _string_or_other(self, raw: str, branches: list[Json]) -> str:
        """Another type than string, if the text is a value of one that is allowed."""
        if any(branch.get("const") == raw for branch in branches):
            return _dumps(raw)
        with suppress(ValueError, SyntaxError, RecursionError):
            text = self._syntax.notation.to_json(raw)
            value = json.loads(text)
            json.dumps(value, allow_nan=False)
            if raw == raw.strip() and any(_may_be(value, branch) for branch in branches):
                return text
        return _dumps(raw)


def _may_be(value: object, branch: Json) -> bool:
    if isinstance(value, str) or branch.get("const", value) != value:
        return False
    kind = schemas.kind_of(value)
    if kind == "number" and not all(holds(value, branch[key]) for key, holds in BOUNDS.items() if key in branch):
        return False
    if branch["type"] == "integer":
        return type(value) is int
    return bool(branch["type"] == kind)


def _string(scanner: Scanner, closing: str, sink: Sink, wrapping: str = "") -> Reading[bool]:
    """Passes a raw string on as JSON, while it comes."""
    sink('"')
    is_whole = yield from _raw(scanner, closing, lambda text: sink(_dumps(text)[1:-1]), wrapping)
    if is_whole:
        sink('"')
    return is_whole


def _raw(scanner: Scanner, closing: str, sink: Sink, wrapping: str = "") -> Reading[bool]:
    space, tag, rest = split_closing(closing)
    end = regex.compile(f"(?:{regex.escape(wrapping + space)})?{regex.escape(tag + rest)}")
    return (yield from scanner.until({"end": end}, sink, must_come=True)) is not None


def _literal(text: str) -> regex.Pattern[str]:
    return regex.compile(regex.escape(text))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(regex.escape, set(texts)))


def _dumps(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
