"""Constrained decoding with llguidance: compiling grammars, and following one token by token."""

import bisect
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence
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
MAX_EXAMPLES, MAX_EXAMPLE_LENGTH = 32, 127  # of strings with a pattern, for closing JSON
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
        self._closers = functools.lru_cache(CACHED_GRAMMARS)(self._closer_for)

    def guide(self, source: str, schema_to_close: dict[str, Any] | None = None) -> "Guide":
        """With the schema that `source` came from, the JSON is closed before its tokens run out."""
        if len(source.encode()) > MAX_GRAMMAR_BYTES:
            raise InvalidRequest(f"the schema or grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes")
        matcher = self._compiled(source).deep_copy()
        closer = None if schema_to_close is None else self._closers(json.dumps(schema_to_close))
        return Guide(matcher, self.tokens.vocab_size, closer)

    def _closer_for(self, schema: str) -> Closer:
        patterned = list(dict.fromkeys(map(json.dumps, _patterned_strings(json.loads(schema)))))[:MAX_EXAMPLES]
        examples = (self._shortest_string(json.loads(each)) for each in patterned)
        return self._closer.with_examples(filter(None, examples))

    def _shortest_string(self, schema: dict[str, Any]) -> bytes | None:
        """Under the least maxLength that can be met, the grammar allows only bytes that lead to the end."""

        def limited(length: int) -> LLMatcher:
            return LLMatcher(self.tokens, from_schema(schema | {"maxLength": length}), log_level=0)

        length = bisect.bisect_left(range(MAX_EXAMPLE_LENGTH), True, key=lambda each: not limited(each).is_error())
        matcher = limited(length)
        tokens = None if matcher.is_error() else self._closer.ending(matcher)
        return self.tokens.decode_bytes(tokens) if tokens else None

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self.tokens, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if not matcher.is_error():
            matcher.compute_bitmask()  # builds the lexer's first states here, and not in a step
        if problem := matcher.get_error() or next(iter(matcher.get_grammar_warnings()), ""):
            raise InvalidRequest(f"the schema or grammar cannot be enforced: {_tidy(problem)}")
        return matcher


def _patterned_strings(node: Any) -> Iterator[dict[str, Any]]:
    """What a schema asks of each string that has a pattern or a format."""
    if isinstance(node, dict):
        if isinstance(node.get("pattern"), str) or isinstance(node.get("format"), str):
            yield {"type": "string"} | {key: node[key] for key in ("pattern", "format", "minLength") if key in node}
        node = list(node.values())
    for member in node if isinstance(node, list) else ():
        yield from _patterned_strings(member)


def _tidy(problem: str) -> str:
    """Without the quotation of the source, which the caller may never have seen."""
    lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*\d*\s*\|", line)]
    message = re.sub(r"^at \d+\(\d+\): | \^$", "", " ".join(lines))
    # llguidance advises an option of its own, which callers cannot set.
    return re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or branches that no value fits two of", message)[:500]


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
