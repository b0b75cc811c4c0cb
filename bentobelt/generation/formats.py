"""Holding an output to the `response_format` or `structured_outputs` that was asked for."""

from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

from bentobelt.decoding import lark
from bentobelt.decoding.grammar import Grammars, GuideRecipe
from bentobelt.errors import InvalidRequest
from bentobelt.generation.options import Options


class Formats:
    """One model's grammars. A tokenizer that can have none fails only the requests that need one."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._grammars = self._build()  # at the start, because this holds the GIL

    @property
    def grammars(self) -> Grammars:
        if isinstance(self._grammars, str):
            raise InvalidRequest(self._grammars)
        return self._grammars

    def end_also_at(self, tokens: Collection[int]) -> None:
        """Only before it is shared."""
        self._end_tokens = self._end_tokens.union(tokens)
        self._grammars = self._build()

    def is_text(self, token: int) -> bool:
        """Whether a grammar matches it by its bytes."""
        return not isinstance(self._grammars, str) and not self._grammars.tokens.is_special_token(token)

    def is_marker(self, token: int) -> bool:
        """Whether a grammar matches it only by its number, as llguidance does with every added <tag>."""
        return not isinstance(self._grammars, str) and self._grammars.tokens.is_special_token(token)

    def _build(self) -> Grammars | str:
        try:
            return Grammars(self._tokenizer, self._vocabulary, self._end_tokens)
        except InvalidRequest as error:
            return str(error)


def format_recipe(options: Options) -> GuideRecipe | None:
    source = format_grammar(options)
    if source is None:
        return None
    return GuideRecipe(source, closed_schema=closed_schema(options))


def closed_schema(options: Options) -> dict[str, Any] | None:
    return options.json_schema if options.close_json else None


def format_grammar(options: Options) -> str | None:
    if options.json_schema is not None:
        return lark.from_schema(options.json_schema)
    structure = options.structured_outputs
    if structure is None:
        return None
    if structure.choice:
        return lark.from_choices(structure.choice)
    if structure.regex is not None:
        return lark.from_regex(structure.regex)
    return lark.from_lark(structure.grammar or " ")  # a blank one is refused when it is compiled


def format_rule(options: Options) -> str | None:
    """As the body of a rule in a larger grammar."""
    if options.json_schema is not None:
        return lark.json_rule(options.json_schema)
    grammar = format_grammar(options)
    return None if grammar is None else lark.nested(grammar)
