"""Finding a short way to end a JSON text that its grammar accepts."""

import copy
import string
from collections import Counter
from collections.abc import Iterable, Sequence

from llguidance import LLMatcher, LLTokenizer

CLOSERS = '"}]'
# Tried in this order: what ends a value, then the shortest values, then filling for a string that may not end yet.
OTHERS = ",0123456789n[{tf" + string.ascii_letters + "@.-_: " + string.punctuation
NON_ASCII_BYTES = range(0x80, 0xF5)  # UTF-8 has none above these
MAX_TOKENS = 512  # the search runs inside a step


class Closer:
    """Searches for endings in one vocabulary, with its tokens of a single byte."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._string_endings: list[list[int]] = []
        self._shortcuts: Sequence[list[int]] = []
        characters = "".join(dict.fromkeys(CLOSERS + OTHERS))
        self._candidates = self._byte_tokens(characters.encode() + bytes(NON_ASCII_BYTES))
        self._closing_quote = self._candidates[:1]
        self._closing_tokens = set(self._candidates[: len(CLOSERS)])

    def with_examples(self, examples: Iterable[bytes]) -> "Closer":
        """One that also tries to finish a string with the end of one of these, each a JSON string in its quotes.

        They are for strings with a pattern: no search by single bytes would hit on the `abc` of `.*abc`.
        """
        tails = {example[start:] for example in examples for start in range(1, len(example) - 1)}
        closer = copy.copy(self)
        closer._string_endings = []
        for tail in sorted(tails, key=lambda tail: (len(tail), tail)):
            tokens = self._byte_tokens(tail)
            if len(tokens) == len(tail):
                closer._string_endings.append(tokens)
        return closer

    def with_shortcuts(self, shortcuts: Sequence[list[int]]) -> "Closer":
        """One that takes any of these wherever it is allowed. They lead to the JSON, and none can be part of it."""
        closer = copy.copy(self)
        closer._shortcuts = shortcuts
        return closer

    def ending(self, matcher: LLMatcher, previous: list[int] | None = None, room: int = 0) -> list[int] | None:
        """Tokens after which the text is valid, or None if none were found. The `previous` often still will do."""
        if matcher.is_accepting():
            return []
        if previous and len(previous) <= room and _completes(matcher, previous):
            return previous
        path = self._search(matcher.deep_copy())
        if path is None:
            return None
        return self._merged(path)

    def _byte_tokens(self, text: bytes) -> list[int]:
        """A token for each byte that has one of its own."""
        found = []
        for value in text:
            byte = bytes([value])
            last = self._vocabulary.tokenize_bytes(byte)[-1:]
            if last and self._vocabulary.decode_bytes(last) == byte:
                found += last
        return found

    def _merged(self, path: list[int]) -> list[int]:
        """The same text in fewer tokens, if the tokenizer has them."""
        if any(map(self._vocabulary.is_special_token, path)):
            return path
        text = self._vocabulary.decode_bytes(path)
        merged = self._vocabulary.tokenize_bytes(text)
        if len(merged) < len(path) and self._vocabulary.decode_bytes(merged) == text:
            return merged
        return path

    def _search(self, matcher: LLMatcher) -> list[int] | None:
        """Greedy, a byte at a time. Inside one value the least used byte goes first, which gets out of `a+@b`."""
        path: list[int] = []
        uses: Counter[int] = Counter()
        while not matcher.is_accepting():
            shortcut = _first_allowed(matcher, self._shortcuts)
            tokens = shortcut or matcher.compute_ff_tokens() or self._string_ending(matcher)
            if not tokens:
                tokens = self._least_used_byte(matcher, uses)
                uses.update(tokens)
            if not tokens or len(path) > MAX_TOKENS or not matcher.consume_tokens(tokens):
                return None
            if self._ends_a_value(tokens):
                uses.clear()
            path += tokens
        return path

    def _string_ending(self, matcher: LLMatcher) -> list[int]:
        """The shortest end of an example that is allowed here, unless the closing quote will do."""
        if not self._string_endings or matcher.validate_tokens(self._closing_quote):
            return []
        return _first_allowed(matcher, self._string_endings)

    def _least_used_byte(self, matcher: LLMatcher, uses: Counter[int]) -> list[int]:
        least_used_first = sorted(self._candidates, key=lambda token: uses[token]) if uses else self._candidates
        return _first_allowed(matcher, ([token] for token in least_used_first))

    def _ends_a_value(self, tokens: list[int]) -> bool:
        return not self._closing_tokens.isdisjoint(tokens) or b"," in self._vocabulary.decode_bytes(tokens)


def _allows(matcher: LLMatcher, tokens: list[int]) -> bool:
    return matcher.validate_tokens(tokens) == len(tokens)


def _first_allowed(matcher: LLMatcher, candidates: Iterable[list[int]]) -> list[int]:
    return next((tokens for tokens in candidates if _allows(matcher, tokens)), [])


def _completes(matcher: LLMatcher, tokens: list[int]) -> bool:
    if not _allows(matcher, tokens):
        return False
    trial = matcher.deep_copy()
    return trial.consume_tokens(tokens) and trial.is_accepting()
