"""Constrained decoding with llguidance: compiling grammars, and following one token by token."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bentobelt.decoding.closing import Closer
from bentobelt.errors import InvalidRequest
from bentobelt.machine import cores

MAX_GRAMMAR_BYTES = 256 * 1024
CACHED_GRAMMARS = 64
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
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)


def from_regex(pattern: str) -> str:
    """As in a schema's patterns, digits and word characters are those of ASCII."""
    return f"start: /{regex_to_lark(pattern, 'dw')}/"


def from_lark(text: str) -> str:
    return LLMatcher.grammar_from_lark(text)


class Grammars:
    """Compiles grammars for one vocabulary, without the GIL, on whichever thread asks."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        try:
            size = max(vocabulary, tokenizer.get_vocab_size())
            self.tokens = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_tokens) or None)
        except ValueError as error:
            raise InvalidRequest(f"this model's tokenizer does not support grammars: {error}") from None
        self._closer = Closer(self.tokens)
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def guide(self, source: str, close_json: bool = False) -> "Guide":
        if len(source.encode()) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"the schema or grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        return Guide(self._compiled(source).deep_copy(), self.tokens.vocab_size, self._closer if close_json else None)

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self.tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()  # builds the lexer's first states here, and not in a step
        if problem := matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""):
            raise InvalidRequest(f"the schema or grammar cannot be enforced: {_tidy(problem)}")
        return matcher


def _tidy(problem: str) -> str:
    """Without the quotation of the source, which the caller may never have seen."""
    lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*\d*\s*\|", line)]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines))[:500]


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: int, closer: Closer | None) -> None:
        self.matcher, self.vocabulary, self._closer = matcher, vocabulary, closer
        self._ending = closer.ending(matcher) if closer else None
        self._closed = False

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""
        return self._closed or self.matcher.is_stopped()

    def check(self) -> None:
        if self.matcher.is_error():
            raise InvalidRequest(f"the grammar failed during generation: {_tidy(self.matcher.get_error())}")

    def advance(self, tokens: list[int], room: int, skip_ahead: bool) -> list[int]:
        """Take these tokens and, with `skip_ahead`, those that the grammar then forces. Returns what was taken.

        When JSON is to be closed in time, an ending that fits in `room` is always kept ready. A token that
        would leave no room for one is dropped, and the last ending that fitted is taken in its place.
        """
        self.matcher.consume_tokens(tokens)
        forced = self.matcher.compute_ff_tokens() if skip_ahead else []
        if forced:
            self.matcher.consume_tokens(forced)
        self.check()
        taken = tokens + forced
        if self._closer:
            left = room - len(taken)
            # A search that found nothing is costly, so it is not tried again at every token.
            ending = (
                self._closer.ending(self.matcher, self._ending, left)
                if self._ending is not None or left % 16 == 0
                else None
            )
            in_time = ending is not None and len(ending) <= left
            if not in_time and self._ending is not None and len(self._ending) <= room:
                self._closed = True
                return self._ending
            self._ending, self._closed = ending, in_time and left == 0
        return taken


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor(cores())


def masks(guides: Sequence[Guide]) -> NDArray[np.int32]:
    """A bitset of the allowed tokens for each, computed in parallel without the GIL."""
    bitsets = np.empty((len(guides), (guides[0].vocabulary + 31) // 32), np.int32)
    fill_next_token_bitmask_par(_executor(), [(guide.matcher, row) for row, guide in enumerate(guides)], bitsets)
    return bitsets
