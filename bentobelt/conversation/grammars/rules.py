"""Collecting the rules of a Lark grammar whose texts have marks and holes.

llguidance's lexer is greedy and never goes back: of two lexemes that may stand in one place, it follows the longer
for as long as it can. So a run of plain text is made one lexeme, together with any white space before or after it.
"""

import itertools
import re
from collections.abc import Sequence

from bentobelt.conversation.markers import MARK, Markers, starts_with_mark
from bentobelt.conversation.syntax import PATTERNS
from bentobelt.decoding.lark import quoted

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{0,8}/"


class Rules:
    """Its methods return expressions, for use in other rules."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")

    def rule(self, *alternatives: str) -> str:
        return self._named("r{}", " | ".join(each.strip() or '""' for each in alternatives))

    def lexeme(self, body: str, lazy: bool = False) -> str:
        name = self._named("L{}", body)
        return self._named("r{}[lazy]", name) if lazy else name

    def literal(self, text: str, before: str = "", after: str = "", lazy: bool = False) -> str:
        """`before` and `after` are terms of a lexeme, which the first and last run of plain text take in."""
        parts = re.split(f"({MARK})", text)
        expressions = []
        for index, part in enumerate(parts):
            if starts_with_mark(part):
                expressions.append(f"<[{self._markers.token(part)}]>")
                continue
            lead = before if index == 0 else ""
            trail = after if index == len(parts) - 1 else ""
            if body := " ".join(filter(None, (lead, terms(part), trail))):
                expressions.append(self.lexeme(body, lazy=lazy and bool(part)))
        return " ".join(expressions)

    def free_text(self, pattern: str = ANY_TEXT) -> str:
        """With the tokens that are only words, though no lexeme matches them."""
        words = self._words()
        text = self.lexeme(pattern)
        return f"{text} ({words} {self.lexeme(ANY_TEXT)})*" if words else text

    def until(self, end: str, without: Sequence[str] = ()) -> str:
        """Any text up to and with the first `end`. It matches none of the patterns that it is `without`."""
        exclusions = "".join(f" & ~({pattern})" for pattern in without)
        run, rest = re.split(f"(?={MARK}|\\Z)", end, maxsplit=1)
        if not run:
            return f"{self.free_text(ANY_TEXT + exclusions)} {self.literal(end)}"
        first = self.lexeme(f"({ANY_TEXT} {terms(run)}){exclusions}", lazy=True)
        if words := self._words():
            later = self.lexeme(f"{ANY_TEXT} {terms(run)}", lazy=True)
            first = self.rule(first, f"{self.free_text(ANY_TEXT + exclusions)} {words} {later}")
        return f"{first} {self.literal(rest)}"

    def _words(self) -> str:
        ranges = ",".join(f"{run[0]}-{run[-1]}" for run in self._markers.words)
        return self.rule(f"<[{ranges}]>") if ranges else ""

    def _named(self, head: str, body: str) -> str:
        if (head, body) not in self._names:
            numbered = head.format(next(self._numbers))
            self._names[head, body] = numbered.removesuffix("[lazy]")
            self.define(numbered, body)
        return self._names[head, body]


def terms(plain: str) -> str:
    """A text with holes but no marks, as part of a lexeme."""
    parts = filter(None, re.split(f"([{''.join(PATTERNS)}])", plain))
    return " ".join(f"/{PATTERNS[part]}/" if part in PATTERNS else quoted(part) for part in parts)
