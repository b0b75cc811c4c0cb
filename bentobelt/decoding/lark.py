"""Writing what an output is held to as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from bentobelt.errors import InvalidRequest

# One space after a comma or colon and none elsewhere: whitespace cannot run away, and keys become forced tokens.
JSON_STYLE: dict[str, Any] = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any], flexible: bool = False, lenient: bool = False) -> str:
    """The body of a rule. A `lenient` one passes over the keywords that llguidance lacks.

    A schema's own options could switch enforcement off, so they are refused.
    """
    if "x-guidance" in schema:
        raise InvalidRequest("the schema keyword 'x-guidance' is not supported")
    options = {"whitespace_flexible": True} if flexible else JSON_STYLE
    if lenient:
        options = options | {"lenient": True}
    try:
        return "%json " + json.dumps(schema | {"x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the schema is not JSON: {error}") from None


def from_schema(schema: dict[str, Any]) -> str:
    return f"start: {json_rule(schema)}"


def from_choices(choices: Sequence[str]) -> str:
    return "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, choices))


def from_regex(pattern: str) -> str:
    """As in a schema's patterns, digits and word characters are those of ASCII."""
    return f"start: /{regex_to_lark(pattern, 'dw')}/"


def from_lark(text: str) -> str:
    return LLMatcher.grammar_from_lark(text)


def nested(grammar: str) -> str:
    """A whole grammar as the body of a rule in another."""
    return f"%lark {{\n{grammar}\n}}"


def after_any_space(source: str) -> str:
    """From what one of the functions above gives."""
    if not source.startswith("{"):
        return f'start: " "? {nested(source)}'
    (grammar,) = json.loads(source)["grammars"]
    return after_any_space(grammar["lark_grammar"].lstrip())


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
