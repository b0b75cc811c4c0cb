"""Choosing the schema that a tool's arguments are held to: all of it, or as much as a grammar can enforce."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from bentobelt.conversation import schemas
from bentobelt.conversation.grammars.arguments import arguments_rule
from bentobelt.conversation.grammars.rules import Rules
from bentobelt.conversation.markers import Markers
from bentobelt.conversation.messages import Json, Tool
from bentobelt.conversation.schemas import Unenforceable
from bentobelt.conversation.syntax import JsonArguments, Parameters
from bentobelt.errors import InvalidRequest

CACHED_SCHEMAS = 512
MAX_PATTERN_TRIALS = 64  # for one schema. Its further patterns are dropped untried
ANY_OBJECT: Json = {"type": "object"}
TYPES = (*schemas.KINDS, "integer")
# What gives a value its shape, each with the type that it has in a well-formed schema.
STRUCTURE: dict[str, type | tuple[type, ...]] = {
    "$defs": dict,
    "$ref": str,
    "additionalProperties": (bool, dict),
    "anyOf": list,
    "const": object,
    "definitions": dict,
    "enum": list,
    "items": (bool, dict),
    "properties": dict,
    "required": list,
    "type": (str, list),
}
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)  # what such raise

Problem = Callable[[str, bool], str]  # why a grammar does not compile, if so, given whether to be lenient


class Loosener:
    """For one syntax. Any thread may use it."""

    def __init__(self, syntax: JsonArguments | Parameters, markers: Markers, problem: Problem) -> None:
        self._syntax = syntax
        self._markers = markers
        self._grammar_problem = problem
        self._cached = functools.lru_cache(CACHED_SCHEMAS)(self._choose)

    def enforceable(self, tool: Tool) -> Tool:
        """With the schema to enforce. A strict tool is refused if that would not be all of its own."""
        schema = schemas.rewritten(tool.parameters, _without_annotations)
        chosen = self._cached(json.dumps(schema), tool.strict)
        if isinstance(chosen, str):
            raise InvalidRequest(f"the parameters of the strict tool {tool.name}: {chosen}", "tools")
        return replace(tool, parameters=chosen)

    def _choose(self, schema_text: str, strict: bool) -> Json | str:
        """The schema, or why there is none."""
        schema = ANY_OBJECT | json.loads(schema_text)
        if strict:
            closed = _closed(schema)
            return self._problem(closed, True, JsonArguments()) or self._problem(closed, True, self._syntax) or closed
        for looser in self._ever_looser(schema | ANY_OBJECT):
            closed = _closed(looser)
            if not self._problem(closed, False, self._syntax):
                return closed
        return ANY_OBJECT

    def _ever_looser(self, schema: Json) -> Iterator[Json]:
        schema = schemas.rewritten(schema, lambda each: _without(each, "x-guidance"))
        yield schema
        mended = schemas.rewritten(schema, functools.partial(self._mended, root=schema, tried={}))
        yield mended
        yield schemas.rewritten(mended, _structure)
        yield _types_alone(mended)

    def _mended(self, schema: Json, root: Json, tried: dict[str, bool]) -> Json:
        """Without what is malformed, patterns that do not compile, and references that lead nowhere."""
        mended: Json = {key: value for key, value in schema.items() if isinstance(value, STRUCTURE.get(key, object))}
        kinds = mended.get("type", [])
        if any(kind not in TYPES for kind in ([kinds] if isinstance(kinds, str) else kinds)):
            del mended["type"]
        if "$ref" in mended and not schemas.resolves(mended["$ref"], root):
            del mended["$ref"]
        if "pattern" in mended:
            pattern = str(mended["pattern"])
            if pattern not in tried and len(tried) < MAX_PATTERN_TRIALS:
                trial = {"type": "object", "properties": {"text": {"type": "string", "pattern": pattern}}}
                tried[pattern] = not self._problem(trial, False, self._syntax)
            if not tried.get(pattern):
                del mended["pattern"]
        return mended

    def _problem(self, schema: Json, strict: bool, syntax: JsonArguments | Parameters) -> str:
        if schema["type"] != "object":
            return "they must be of type 'object'"
        rules = Rules(self._markers)
        try:
            start = arguments_rule(rules, syntax, Tool("", "", schema, strict))
        except Unenforceable as keyword:
            return f"this model's syntax for calls cannot enforce {keyword}"
        except InvalidRequest as error:
            return str(error)
        except MALFORMED:
            return "they are not a valid schema"
        return self._grammar_problem(rules.grammar(start), not strict)


def _without(schema: Json, *keywords: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keywords}


def _without_annotations(schema: Json) -> Json:
    return _without(schema, *schemas.ANNOTATIONS)


def _closed(schema: Json) -> Json:
    """A function takes no parameters but those that it names. Small models would make some up, or copy the schema."""
    may_name_more = schema.keys() & {"$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties"}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if may_name_more or not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    unlisted = {name: True for name in required if isinstance(name, str) and name not in properties}
    return schema | {"properties": properties | unlisted, "additionalProperties": False}


def _structure(schema: Json) -> Json:
    if isinstance(schema.get("oneOf"), list):
        schema = {"anyOf": schema["oneOf"]} | schema
    if schema.keys() & {"allOf", "patternProperties"}:  # which may allow further properties
        schema = _without(schema, "additionalProperties")
    if "prefixItems" in schema:
        schema = _without(schema, "items")
    return {key: value for key, value in schema.items() if key in STRUCTURE}


def _types_alone(schema: Json) -> Json:
    def type_of(member: Any) -> Json:
        return {"type": member["type"]} if isinstance(member, dict) and member.get("type") else {}

    properties = {name: type_of(member) for name, member in schema.get("properties", {}).items()}
    if not properties:
        return ANY_OBJECT
    return ANY_OBJECT | {"properties": properties, "required": schema.get("required", [])}
