"""Looking into a tool's JSON schema, for syntaxes in which llguidance's own JSON cannot stand for all of it."""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from bentobelt.conversation.messages import Json

KINDS = ("string", "number", "boolean", "null", "array", "object")
ANY: list[Json] = [{"type": kind} for kind in KINDS]
ANNOTATIONS = frozenset({"$comment", "default", "deprecated", "description", "examples", "title"})
MAX_DEPTH = 16  # of references and unions within one value
MAX_BRANCHES = 4096
# Where a schema holds other schemas.
BY_NAME = ("$defs", "definitions", "patternProperties", "properties")
IN_PLACE = ("additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")


class Unenforceable(Exception):
    """Its message names a keyword."""


def kind_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def branches(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    """Schemas that together allow what this one does. Each has one `type`, and no reference, union or enum."""
    if not isinstance(schema, dict):
        return [] if schema is False else ANY
    if depth > MAX_DEPTH:
        raise Unenforceable("$ref")
    own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf", "enum")}
    found = _by_type(own)
    for choices in _constraints(schema, root):
        others = [branch for choice in choices for branch in branches(choice, root, depth + 1)]
        if len(found) * len(others) > MAX_BRANCHES * len(KINDS):
            raise Unenforceable("anyOf")
        found = [both for first in found for second in others if (both := _merged(first, second))]
    return found


def _constraints(schema: Json, root: Json) -> Iterator[list[Any]]:
    """Lists of schemas. A value fits one of each list."""
    if "$ref" in schema:
        yield [_referent(schema["$ref"], root)]
    for part in schema.get("allOf", ()):
        yield [part]
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            yield schema[keyword]
    if "enum" in schema:
        yield [{"const": value} for value in schema["enum"]]


def resolves(reference: str, root: Json) -> bool:
    try:
        _referent(reference, root)
    except Unenforceable:
        return False
    return True


def standalone(part: Json, root: Json) -> Json:
    """A part of `root` whose references still lead where they did."""

    def redirected(schema: Json) -> Json:
        moved = {key: value for key, value in schema.items() if key != "$id"}
        if str(schema.get("$ref")).startswith("#"):
            moved["$ref"] = "#/$defs/root" + schema["$ref"][1:]
        return moved

    if '"$ref"' not in json.dumps(part):
        return part
    result: Json = rewritten(part, redirected)
    return result | {"$defs": {"root": rewritten(root, redirected)}}


def _referent(reference: str, root: Json) -> Any:
    start, *steps = unquote(reference).split("/")
    node: Any = root
    try:
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise Unenforceable("$ref") from None
    if start != "#":
        raise Unenforceable("$ref")
    return node


def _by_type(schema: Json) -> list[Json]:
    if "const" in schema:
        return [schema | {"type": kind_of(schema["const"])}]
    kinds = schema.get("type", KINDS)
    return [schema | {"type": kind} for kind in ([kinds] if isinstance(kinds, str) else kinds)]


def _merged(first: Json, second: Json) -> Json | None:
    """What fits both, or None if nothing can."""
    kinds = {first["type"], second["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    merged = first | second | {"type": min(kinds)}
    for keyword in first.keys() & second.keys() - ANNOTATIONS - {"type", *BY_NAME[:2]}:
        if first[keyword] == second[keyword]:
            continue
        if keyword == "const":
            return None
        if keyword == "required":
            merged[keyword] = list(dict.fromkeys(first[keyword] + second[keyword]))
        elif keyword == "properties":
            shared = first[keyword].keys() & second[keyword].keys()
            both = {name: {"allOf": [first[keyword][name], second[keyword][name]]} for name in shared}
            merged[keyword] = first[keyword] | second[keyword] | both
        else:
            raise Unenforceable(keyword)
    return merged


def members(branch: Json) -> Json:
    """The schema of each property that an object's branch names."""
    others = branch.get("additionalProperties", True)
    return {**dict.fromkeys(branch.get("required", ()), others), **branch.get("properties", {})}


def rewritten(schema: Any, rewrite: Callable[[Json], Json]) -> Any:
    """With `rewrite` applied to it and to every schema within."""
    if isinstance(schema, list):
        return [rewritten(each, rewrite) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(rewrite(schema))
    for keyword, value in result.items():
        if keyword in IN_PLACE:
            result[keyword] = rewritten(value, rewrite)
        elif keyword in BY_NAME and isinstance(value, dict):
            result[keyword] = {name: rewritten(each, rewrite) for name, each in value.items()}
    return result
