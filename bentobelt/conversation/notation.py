"""The ways in which a model writes lists and objects inside its arguments."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

Scalar = bool | None
WORDS: dict[str, Scalar] = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
BARE_KEY = r"[^\s{}\[\],:][^{}\[\],:]*"
QUOTED = r'"(?:[^"\\]|\\.)*"' + "|" + r"'(?:[^'\\]|\\.)*'"


@dataclass(frozen=True)
class Notation:
    """Strings are between two `quote`s. If that is a marker, they have no escapes, and keys have no quotes."""

    quote: str
    comma: str = ", "
    colon: str = ": "

    @property
    def has_escapes(self) -> bool:
        return self.quote in ('"', "'")

    def write(self, value: Any) -> str:
        if self.has_escapes:
            return repr(value) if self == PYTHON else json.dumps(value, ensure_ascii=False)
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write, value)) + "]"
        if isinstance(value, dict):
            return "{" + self.comma.join(key + self.colon + self.write(each) for key, each in value.items()) + "}"
        return json.dumps(value)

    def to_json(self, text: str) -> str:
        """For one whole value. Numbers stay as they are written."""
        if self.has_escapes:
            return re.sub(f"{QUOTED}|True|False|None", _python_to_json, text)
        quote = re.escape(self.quote)
        key = rf"(?<=[{{,])\s*(?!{quote})(?P<key>{BARE_KEY})(?=:)"
        return re.sub(f"{quote}(?P<string>.*?){quote}|{key}|True|False|None", _bare_to_json, text, flags=re.DOTALL)


JSON = Notation('"')
PYTHON = Notation("'")


def _python_to_json(match: re.Match[str]) -> str:
    if match[0].startswith('"'):
        return match[0]
    return json.dumps(ast.literal_eval(match[0]), ensure_ascii=False)


def _bare_to_json(match: re.Match[str]) -> str:
    value = match[match.lastgroup] if match.lastgroup else WORDS[match[0]]
    return json.dumps(value, ensure_ascii=False)
