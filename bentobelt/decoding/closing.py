"""Finding a short way to end a JSON text that its grammar accepts."""

import copy
import string
from collections import Counter
from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer

CLOSERS = '"}]'
# Tried in this order: what ends a value, then the shortest values, then filling for a string that may not end yet.
OTHERS = ",0123456789n[{tf" + string.ascii_letters + "@.-_: " + string.punctuation
MAX_TOKENS = 512  # the search runs inside a step


class Closer:
    def __init__(self, tokens: LLTokenizer) -> None:
        self._tokens = tokens
        self._string_endings: list[list[int]] = []
        singles = [char.encode() for char in dict.fromkeys(CLOSERS + OTHERS)] + [
            bytes([byte]) for byte in range(128, 245)
        ]
        found = map(self._single, singles)
        self._singles = [token for token in found if token is not None]
        self._closers = set(self._singles[: len(CLOSERS)])

    def with_examples(self, examples: Iterable[bytes]) -> "Closer":
        """One that also tries to finish a string with the end of one of these, each a JSON string in its quotes.

        They are for strings with a pattern: no search by single bytes would hit on the `abc` of `.*abc`.
        """
        tails = {example[start:] for example in examples for start in range(1, len(example) - 1)}
        closer = copy.copy(self)
        closer._string_endings = []
        for tail in sorted(tails, key=lambda tail: (len(tail), tail)):
            tokens = [self._single(bytes([byte])) for byte in tail]
            if None not in tokens:
                closer._string_endings.append([token for token in tokens if token is not None])
        return closer

    def ending(self, matcher: LLMatcher, last: list[int] | None = None, room: int = 0) -> list[int] | None:
        """Tokens after which the text is valid, or None if none were found. The `last` often still will do."""
        if matcher.is_accepting():
            return []
        if last and len(last) <= room and matcher.validate_tokens(last) == len(last):
            trial = matcher.deep_copy()
            if trial.consume_tokens(last) and trial.is_accepting():
                return last
        path = self._search(matcher.deep_copy())
        if path is None:
            return None
        merged = self._tokens.tokenize_bytes(self._tokens.decode_bytes(path))
        exact = self._tokens.decode_bytes(merged) == self._tokens.decode_bytes(path)
        return merged if exact and len(merged) < len(path) else path

    def _single(self, byte: bytes) -> int | None:
        tokens = self._tokens.tokenize_bytes(byte)
        return tokens[-1] if tokens and self._tokens.decode_bytes(tokens[-1:]) == byte else None

    def _string_ending(self, matcher: LLMatcher) -> list[int]:
        if not self._string_endings or matcher.validate_tokens(self._singles[:1]):
            return []  # the closing quote will do
        return next((each for each in self._string_endings if matcher.validate_tokens(each) == len(each)), [])

    def _search(self, matcher: LLMatcher) -> list[int] | None:
        """Greedy, a byte at a time. Inside one value the least used byte goes first, which gets out of `a+@b`."""
        path: list[int] = []
        used: Counter[int] = Counter()
        while not matcher.is_accepting():
            tokens = matcher.compute_ff_tokens() or self._string_ending(matcher)
            if not tokens:
                order = sorted(self._singles, key=lambda token: used[token]) if used else self._singles
                tokens = next(([token] for token in order if matcher.validate_tokens([token])), [])
                used.update(tokens)
            if not tokens or len(path) > MAX_TOKENS or not matcher.consume_tokens(tokens):
                return None
            if not self._closers.isdisjoint(tokens) or b"," in self._tokens.decode_bytes(tokens):
                used.clear()
            path += tokens
        return path
