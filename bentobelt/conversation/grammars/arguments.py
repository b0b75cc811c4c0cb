"""The grammar of one tool's arguments."""

from typing import Any

from bentobelt.conversation.grammars.rules import Rules
from bentobelt.conversation.grammars.strings import raw_string
from bentobelt.conversation.grammars.values import Values
from bentobelt.conversation.messages import Tool
from bentobelt.conversation.syntax import KEY, JsonArguments, Parameters
from bentobelt.decoding.lark import json_rule

FIRST_CHARACTERS = {"array": "[", "object": "{"}


def arguments_rule(rules: Rules, syntax: JsonArguments | Parameters, tool: Tool) -> str:
    if isinstance(syntax, JsonArguments):
        return rules.rule(json_rule(tool.parameters, flexible=syntax.flexible, lenient=not tool.strict))
    return _ParameterRules(rules, syntax, tool).rule()


class _ParameterRules:
    def __init__(self, rules: Rules, syntax: Parameters, tool: Tool) -> None:
        self._rules = rules
        self._syntax = syntax
        self._schema = tool.parameters
        self._strict = tool.strict
        self._values = Values(rules, syntax.notation, tool.parameters, tool.strict)

    def rule(self) -> str:
        syntax = self._syntax
        repeats_key = KEY in "".join(syntax.frames["string"])  # which a grammar can do only for keys that it knows
        return self._values.either(
            self._values.members(branch, syntax.opening, syntax.separator, self._parameter, free_keys=not repeats_key)
            for branch in self._values.branches(self._schema)
            if branch["type"] == "object"
        )

    def _parameter(self, key_terms: str, key: str, schema: Any) -> str:
        branches = self._values.branches(schema)
        not_starting = ""  # or a list that breaks its schema could pass as a raw string, and be read as a list
        if not self._syntax.is_typed:
            not_starting = "".join(FIRST_CHARACTERS.get(branch["type"], "") for branch in branches)
        alternatives = []
        for branch in branches:
            opening, closing = self._syntax.frame(branch["type"], key)
            if branch["type"] == "string" and not self._syntax.quoted:
                value = raw_string(self._rules, branch, closing, self._strict, not_starting)
            else:
                value = self._values.written(branch, closing)
            alternatives.append(f"{self._rules.literal(opening, before=key_terms)} {value}")
        return self._values.either(alternatives)
