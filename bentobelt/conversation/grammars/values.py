"""The grammar of values in a notation, such as Python's, for which llguidance's own JSON cannot stand."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from bentobelt.conversation import schemas
from bentobelt.conversation.grammars import strings
from bentobelt.conversation.grammars.rules import Rules
from bentobelt.conversation.messages import Json
from bentobelt.conversation.notation import BARE_KEY, JSON, PYTHON, WORDS, Notation
from bentobelt.conversation.schemas import Unenforceable
from bentobelt.conversation.syntax import FREE_KEY
from bentobelt.decoding.lark import json_rule, quoted

LAST_BIT = 63  # of a rule's parameter. It stands for every key that has none of its own
NOT_FOLLOWED = ("maxProperties", "minProperties", "patternProperties")  # outside JSON
# Between single quotes. A string with escapes can be held to its schema only between double ones, as JSON.
UNESCAPED = r"/[^'\\\x00-\x1f]*/"
ESCAPED = r"""/([^'\\\x00-\x1f]|\\[nrt'"\\])*/"""

# From the terms of a key, its text (empty for a key that no schema names) and its schema to an expression.
Member = Callable[[str, str, Any], str]


class Values:
    """For the values within the schema `root`. Its methods return expressions."""

    def __init__(self, rules: Rules, notation: Notation, root: Json, strict: bool) -> None:
        self._rules = rules
        self._notation = notation
        self._root = root
        self._strict = strict
        self._names: dict[str, str] = {}  # of each schema's rule, which may refer to itself

    def branches(self, schema: Any) -> list[Json]:
        return schemas.branches(schema, self._root)

    def either(self, expressions: Iterable[str]) -> str:
        alternatives = list(dict.fromkeys(expressions))
        if not alternatives:
            raise Unenforceable("a schema that no value fits")
        return self._rules.rule(*alternatives)

    def written(self, branch: Json, closing: str = "") -> str:
        """A value in the notation, and then the closing."""
        rules = self._rules
        if branch["type"] in ("boolean", "null"):
            return rules.literal(closing, before=_words(branch))
        return f"{self._other_than_word(branch)} {rules.literal(closing)}"

    def members(self, branch: Json, opening: str, separator: str, member: Member, free_keys: bool = True) -> str:
        """Each starts with `opening`. They may come in any order, as models are trained to write them, but not twice.

        The rule's parameter has a bit for each key that has been written. The required keys have the lowest.
        """
        named = {key: schema for key, schema in schemas.members(branch).items() if self.branches(schema)}
        required = len(named.keys() & set(branch.get("required", ())))
        self._check_followed(branch, required)
        choices = [(member(quoted(key), key, named[key]), min(bit, LAST_BIT)) for bit, key in enumerate(named)]
        others = branch.get("additionalProperties", "properties" not in branch)
        if free_keys and self.branches(others):
            key = " & ".join([f"/{FREE_KEY}/", *(f"~{quoted(key)}" for key in schemas.members(branch))])
            choices.append((member(f"({key})", "", others), LAST_BIT))
        if not choices:
            return ""

        rules = self._rules
        rest = rules.new_name()
        steps = [f'"" %if is_ones([0:{min(required, LAST_BIT)}])' if required else '""']
        for body, bit in choices:
            condition = "" if bit == LAST_BIT else f" %if bit_clear({bit})"
            steps.append(f"{rules.literal(separator + opening)} {body} {rest}::set_bit({bit}){condition}")
        rules.define(f"{rest}::_", " | ".join(steps))
        starts = [f"{rules.literal(opening)} {body} {rest}::{hex(1 << bit)}" for body, bit in choices]
        if not required:
            starts.append("")
        return rules.rule(*starts)

    def _check_followed(self, branch: Json, required: int) -> None:
        unfollowed = [keyword for keyword in NOT_FOLLOWED if keyword in branch]
        if required > LAST_BIT:
            unfollowed.append(f"required, with over {LAST_BIT} names")
        if unfollowed and self._strict:
            raise Unenforceable(unfollowed[0])

    def _any_of_schema(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._rules.new_name()
            self._rules.define(self._names[key], self.either(map(self.written, self.branches(schema))))
        return self._names[key]

    def _other_than_word(self, branch: Json) -> str:
        kind = branch["type"]
        if self._notation == JSON or kind in ("integer", "number"):
            return self._json(branch)
        if kind == "string":
            return self._string(branch)
        if "const" in branch:
            return self._rules.literal(self._notation.write(branch["const"]))
        if kind == "array":
            return self._array(branch)
        members = self.members(branch, "", self._notation.comma, self._member)
        return f'"{{" {members} "}}"'

    def _json(self, branch: Json) -> str:
        return self._rules.rule(json_rule(schemas.standalone(branch, self._root), lenient=not self._strict))

    def _string(self, branch: Json) -> str:
        if self._notation != PYTHON:
            quote = self._notation.quote
            return f"{self._rules.literal(quote)} {strings.raw_string(self._rules, branch, quote, self._strict)}"
        demands = strings.constraints(branch, self._strict)
        text = " & ".join([*demands, UNESCAPED]) if demands else ESCAPED
        return self._rules.rule(self._json(branch), self._rules.lexeme(f"""{quoted("'")} ({text}) {quoted("'")}"""))

    def _array(self, branch: Json) -> str:
        comma = quoted(self._notation.comma)
        min_items = int(branch.get("minItems", 0))
        max_items = branch.get("maxItems")
        item = branch.get("items", True)
        has_items = bool(self.branches(item))
        leading = branch.get("prefixItems") or ([item] if has_items else [])
        leading = leading[:max_items]
        rest = ""
        if has_items and max_items != len(leading):
            upper = "" if max_items is None else max_items - len(leading)
            rest = f"({comma} {self._any_of_schema(item)}){{{max(0, min_items - len(leading))},{upper}}}"
        for index in reversed(range(len(leading))):
            rest = self._rules.rule(f"{comma if index else ''} {self._any_of_schema(leading[index])} {rest}")
            if index >= min_items:
                rest += "?"
        return f'"[" {rest} "]"'

    def _member(self, key_terms: str, key: str, schema: Any) -> str:
        if self._notation != PYTHON:
            if key and not re.fullmatch(BARE_KEY, key):
                raise Unenforceable(f"the property name {key!r}")
            spelled = key_terms
        elif key:
            spelled = f"({quoted(repr(key))} | {quoted(quoted(key))})"
        else:
            spelled = f'("\'" {key_terms} "\'" | "\\"" {key_terms} "\\"")'
        return f"{self._rules.literal(self._notation.colon, before=spelled)} {self._any_of_schema(schema)}"


def _words(branch: Json) -> str:
    """In JSON's spelling and in Python's, since templates mix them."""
    kind = branch["type"]
    words = [
        word for word, value in WORDS.items() if schemas.kind_of(value) == kind and branch.get("const", value) == value
    ]
    return "(" + " | ".join(map(quoted, words)) + ")"
