"""Writing what an output is held to as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from bentobelt.decoding.tools import CallSyntax
from bentobelt.errors import InvalidRequest

# One space after a comma or colon and none elsewhere: whitespace cannot run away, and keys become forced tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any]) -> str:
    """A Lark expression for the schema. Options of its own could switch enforcement off, so they are refused."""
    if "x-guidance" in schema:
        raise InvalidRequest("the schema keyword 'x-guidance' is not supported")
    try:
        return "%json " + json.dumps(schema | {"x-guidance": JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the schema is not JSON: {error}") from None


def from_schema(schema: dict[str, Any]) -> str:
    return f"start: {json_rule(schema)}"


def from_choices(choices: Sequence[str]) -> str:
    return "start: CHOICE\nCHOICE: " + " | ".join(map(_quoted, choices))


def from_regex(pattern: str) -> str:
    """As in a schema's patterns, digits and word characters are those of ASCII."""
    return f"start: /{regex_to_lark(pattern, 'dw')}/"


def from_lark(text: str) -> str:
    return LLMatcher.grammar_from_lark(text)


class CallGrammar:
    """Grammars for a turn with calls to some tools. `argument_rules` has each tool's `json_rule`, by its name.

    `special_tokens`, by their texts, are those that no literal text matches.
    """

    def __init__(
        self, syntax: CallSyntax, argument_rules: Mapping[str, str], special_tokens: Mapping[str, int], parallel: bool
    ) -> None:
        self._syntax = syntax
        self._special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special_pattern = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        self._trigger = self._literal(syntax.trigger)
        self._call_rules = self._rules_after_trigger(argument_rules, parallel)

    def calls_only(self) -> str:
        return self._with_call_rules(f"start: {self._trigger} calls")

    def calls_or_json(self, rule: str) -> str:
        return self._with_call_rules(f"start: {self._trigger} calls | answer", f"answer: {rule}")

    def prose_then_calls(self) -> str:
        """Either may be left out. The prose may hold a reasoning model's special tokens, such as <think>."""
        or_thinking = "".join(f" | <[{token}]>" for text, token in self._special_tokens.items() if "think" in text)
        trigger_is_special = self._syntax.trigger in self._special_tokens
        if or_thinking or trigger_is_special:
            start = f"start: (PROSE{or_thinking})* (head calls)?"
        else:
            start = "start: PROSE | head calls"
        # PROSE would also match a trigger that is plain text, so a lazy rule stops it at the first.
        head = f"head: {self._trigger}" if trigger_is_special else f"head[lazy]: PROSE {self._trigger}"
        return self._with_call_rules(start, head, "PROSE: /(.|\\n)*/")

    def _with_call_rules(self, *rules: str) -> str:
        return "\n".join([*rules, *self._call_rules])

    def _rules_after_trigger(self, argument_rules: Mapping[str, str], parallel: bool) -> list[str]:
        syntax = self._syntax
        opening = self._literal(syntax.opening.removeprefix(syntax.trigger))
        more_calls = ""
        if parallel and syntax.between:
            more_calls = f"({self._literal(syntax.between)} call)*"
        alternatives = []
        arguments = []
        for index, (name, rule) in enumerate(argument_rules.items()):
            alternatives.append(f"{self._literal(name + syntax.middle)} arguments{index}")
            arguments.append(f"arguments{index}: {rule}")
        return [
            f"calls: {opening} call {more_calls} {self._literal(syntax.closing)}",
            "call: " + " | ".join(alternatives),
            *arguments,
        ]

    def _literal(self, text: str) -> str:
        """Lark for just this text, with each special token in it by its id."""
        parts = self._special_pattern.split(text) if self._special_tokens else [text]
        terms = []
        for part in filter(None, parts):
            if part in self._special_tokens:
                terms.append(f"<[{self._special_tokens[part]}]>")
            else:
                terms.append(_quoted(part))
        return " ".join(terms)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
