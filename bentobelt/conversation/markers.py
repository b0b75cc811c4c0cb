"""Markers: the tokens, such as <think>, that give a turn its structure.

In a syntax and in what the reader is given, each stands as one character, its mark. Marks are lone surrogates,
which no decoded text holds, so a marker that a model spells out with ordinary tokens is only text.
"""

import functools
import re
from collections.abc import Collection, Mapping

from bentobelt.decoding.text import MARKS

MARK = f"[{chr(MARKS[0])}-{chr(MARKS[-1])}]"  # as a regular expression


def starts_with_mark(text: str) -> bool:
    return bool(text) and ord(text[0]) in MARKS


def any_of(texts: Collection[str]) -> str:
    """A regular expression that takes the longest of these."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class Markers:
    """`tokens` are those that no text in a grammar matches, by their spellings. The `special` ones never show.

    A token gets its mark when it is first met, which is while the syntax is learned.
    """

    def __init__(self, tokens: Mapping[str, int], special: Collection[int]) -> None:
        self._tokens = tokens
        self._special = special
        self._pattern = re.compile(any_of(tokens))
        self.marks: dict[int, str] = {}  # by token
        self._spellings: dict[int, str] = {}  # by mark, for str.translate
        self._shown: dict[int, str] = {}

    def mark(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._mark_of(match[0]), text)

    def spell(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def show(self, marked: str) -> str:
        """For a caller, where a marker has come out of place."""
        return marked.translate(self._shown)

    def token(self, mark: str) -> int:
        return self._tokens[self.spell(mark)]

    @functools.cached_property
    def words(self) -> list[range]:
        """The tokens that look like markers but are only text, such as Gemma's <table>. Ask only after learning."""
        runs: list[range] = []
        for token in sorted(set(self._tokens.values()).difference(self._special, self.marks)):
            first = runs.pop().start if runs and runs[-1].stop == token else token
            runs.append(range(first, token + 1))
        return runs

    def _mark_of(self, spelling: str) -> str:
        token = self._tokens[spelling]
        if token not in self.marks:
            code = MARKS[len(self.marks)]
            self.marks[token] = chr(code)
            self._spellings[code] = spelling
            self._shown[code] = "" if token in self._special else spelling
        return self.marks[token]
