"""Constrained decoding with llguidance: compiling grammars, and following one token by token."""

import bisect
import functools
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, fill_next_token_bitmask_par_with_draft_tokens
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from bentobelt.decoding.closing import Closer
from bentobelt.decoding.lark import from_schema
from bentobelt.errors import InvalidRequest
from bentobelt.machine import cores

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_PARSER_ITEMS = 4096  # at one place. Each way to open a call to each tool is one
ONE_WAY = re.compile(r"\b(stop|max_tokens)\s*=")  # llguidance cannot roll a grammar with such rules back
CACHED_GRAMMARS = 64
MAX_MESSAGE_LENGTH = 500
# Of strings with a pattern, for closing JSON.
MAX_EXAMPLES = 32
MAX_EXAMPLE_LENGTH = 127
SEARCH_AGAIN_EVERY = 16  # tokens. A search for an ending that found nothing is costly


@dataclass(frozen=True)
class GuideRecipe:
    """What a `Guide` is made from. It is plain data, so that another process can make the same one."""

    source: str
    lenient: bool = False  # if not, a warning is an error
    closed_schema: dict[str, Any] | None = None  # with one, its JSON is closed before the tokens run out
    ways_to_json: Sequence[list[int]] = ()  # tokens that closing may take to get there
    written: Sequence[int] = ()  # what the output continues, if the grammar can begin with it


class Grammars:
    """Compiles grammars for one vocabulary, without the GIL, on whichever thread asks."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Collection[int]) -> None:
        try:
            size = max(vocabulary, tokenizer.get_vocab_size())
            self.tokens = LLTokenizer(_spelled_out(tokenizer), n_vocab=size, eos_token=sorted(end_tokens) or None)
        except ValueError as error:
            raise InvalidRequest(f"this model's tokenizer does not support grammars: {error}") from None
        self._closer = Closer(self.tokens)
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)
        self._closers = functools.lru_cache(CACHED_GRAMMARS)(self._closer_for)

    def guide(self, recipe: GuideRecipe) -> "Guide":
        compiled = _size_problem(recipe.source) or self._compiled(recipe.source, recipe.lenient)
        if isinstance(compiled, str):
            raise InvalidRequest(compiled)
        closer = None
        if recipe.closed_schema is not None:
            closer = self._closers(json.dumps(recipe.closed_schema)).with_shortcuts(recipe.ways_to_json)
        return Guide(recipe, compiled.deep_copy(), self.tokens.vocab_size, closer)

    def compiles(self, source: str) -> bool:
        """Leniently. It is kept for `guide`."""
        return not isinstance(_size_problem(source) or self._compiled(source, True), str)

    def problem(self, source: str, lenient: bool = False) -> str:
        """Why the grammar does not compile, or nothing. It is not kept."""
        return _size_problem(source) or _problem(self._matcher(source), lenient)

    def _compile(self, source: str, lenient: bool) -> LLMatcher | str:
        matcher = self._matcher(source)
        if not matcher.is_error():
            matcher.compute_bitmask()  # builds the lexer's first states here, and not in a step
        return _problem(matcher, lenient) or matcher

    def _matcher(self, source: str) -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
        return LLMatcher(self.tokens, source, log_level=0, limits=limits)

    def _closer_for(self, schema_text: str) -> Closer:
        distinct = {json.dumps(schema): schema for schema in _patterned_strings(json.loads(schema_text))}
        examples = [self._shortest_string(schema) for schema in list(distinct.values())[:MAX_EXAMPLES]]
        return self._closer.with_examples(filter(None, examples))

    def _shortest_string(self, schema: dict[str, Any]) -> bytes | None:
        """Under the smallest maxLength that can be met, the grammar allows only bytes that lead to the end."""

        def limited_to(length: int) -> LLMatcher:
            return LLMatcher(self.tokens, from_schema(schema | {"maxLength": length}), log_level=0)

        def can_be_met(length: int) -> bool:
            return not limited_to(length).is_error()

        shortest = bisect.bisect_left(range(MAX_EXAMPLE_LENGTH), True, key=can_be_met)
        matcher = limited_to(shortest)
        if matcher.is_error():
            return None
        tokens = self._closer.ending(matcher)
        return self.tokens.decode_bytes(tokens) if tokens else None


def _spelled_out(tokenizer: Tokenizer) -> str:
    """llguidance knows SentencePiece's mark for a space only in the form that Llama's tokenizer has."""
    if not isinstance(tokenizer.decoder, decoders.Metaspace):
        return str(tokenizer.to_str())
    mark = tokenizer.decoder.replacement
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.normalizer = normalizers.Sequence([])
    copy.pre_tokenizer = pre_tokenizers.Metaspace(mark, prepend_scheme="never")
    copy.decoder = decoders.Sequence([decoders.Replace(mark, " "), decoders.ByteFallback(), decoders.Fuse()])
    return str(copy.to_str())


def _size_problem(source: str) -> str:
    if len(source.encode()) > MAX_GRAMMAR_BYTES:
        return f"the schema or grammar is over the limit of {MAX_GRAMMAR_BYTES} bytes"
    return ""


def _problem(matcher: LLMatcher, lenient: bool) -> str:
    problem = matcher.get_error()
    if not problem and not lenient:
        problem = next(iter(matcher.get_grammar_warnings()), "")
    return f"the schema or grammar cannot be enforced: {_tidy(problem)}" if problem else ""


def _patterned_strings(node: Any) -> Iterator[dict[str, Any]]:
    """What a schema asks of each string that has a pattern or a format."""
    if isinstance(node, list):
        for member in node:
            yield from _patterned_strings(member)
    elif isinstance(node, dict):
        if isinstance(node.get("pattern"), str) or isinstance(node.get("format"), str):
            yield {"type": "string"} | {key: node[key] for key in ("pattern", "format", "minLength") if key in node}
        for member in node.values():
            yield from _patterned_strings(member)


def _tidy(problem: str) -> str:
    """Without the quotation of the source, which the caller may never have seen."""
    lines = [line.strip() for line in problem.splitlines() if not re.match(r"\s*\d*\s*\|", line)]
    message = re.sub(r"^at \d+\(\d+\): | \^$", "", " ".join(lines))
    # llguidance advises an option of its own, which callers cannot set.
    message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf, or branches that no value fits two of", message)
    return message[:MAX_MESSAGE_LENGTH]


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, recipe: GuideRecipe, matcher: LLMatcher, vocabulary: int, closer: Closer | None) -> None:
        self.recipe = recipe
        self.matcher = matcher
        self.vocabulary = vocabulary
        if recipe.written and self.allows(recipe.written):
            matcher.consume_tokens(list(recipe.written))
        self._can_go_back = not ONE_WAY.search(recipe.source)
        self._closer = closer
        self._ending = closer.ending(matcher) if closer else None
        self._closed = False

    @property
    def complete(self) -> bool:
        """Nothing more can follow."""
        return self._closed or self.matcher.is_stopped()

    def check(self) -> None:
        if self.matcher.is_error():
            raise InvalidRequest(f"the grammar failed during generation: {_tidy(self.matcher.get_error())}")

    def allows(self, tokens: Sequence[int]) -> bool:
        return self.matcher.validate_tokens(list(tokens)) == len(tokens)

    def checkable(self, draft: list[int]) -> list[int]:
        """As much of a draft as the grammar allows, and can be followed along without being moved for good."""
        return draft[: self.matcher.validate_tokens(draft)] if self._can_go_back else []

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
            return self._taken_or_ending(self._closer, taken, room)
        return taken

    def _taken_or_ending(self, closer: Closer, taken: list[int], room: int) -> list[int]:
        previous = self._ending
        room_after = room - len(taken)
        ending = None
        if previous is not None or room_after % SEARCH_AGAIN_EVERY == 0:
            ending = closer.ending(self.matcher, previous, room_after)
        ending_fits = ending is not None and len(ending) <= room_after
        if not ending_fits and previous is not None and len(previous) <= room:
            self._closed = True
            return previous
        self._ending = ending
        self._closed = ending_fits and room_after == 0
        return taken


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor(cores())


def masks(guides: Sequence[Guide], drafts: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """Bitsets of the allowed tokens: for each guide as it is, and then after each token of its draft.

    They are computed in parallel without the GIL, and the guides stay where they were.
    """
    plain = []
    drafted = []
    row = 0
    for guide, draft in zip(guides, drafts, strict=True):
        if draft:
            drafted.append((guide.matcher, row, list(draft)))
        else:
            plain.append((guide.matcher, row))
        row += 1 + len(draft)
    bitsets = np.empty((row, math.ceil(guides[0].vocabulary / 32)), np.int32)
    if plain:
        fill_next_token_bitmask_par(_executor(), plain, bitsets)
    if drafted:
        fill_next_token_bitmask_par_with_draft_tokens(_executor(), drafted, bitsets)
    return bitsets
