"""Turning what a caller asked for into requests for the engine. It is slow, so it runs off the model's thread."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from bentobelt.decoding import lark
from bentobelt.decoding.grammar import Grammars
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.decoding.text import Detokenizer
from bentobelt.engine.messages import Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.defaults import Defaults
from bentobelt.generation.options import ChatOptions, Function, NamedTool, Options, TextOptions
from bentobelt.generation.templates import ChatTemplate
from bentobelt.models.loading import LoadedModel
from bentobelt.models.tokenizer import PreparedTokenizer
from bentobelt.textfiles import is_text

Number = TypeVar("Number", int, float)


class Prompter:
    """One model's tokenizer, chat template and grammars. Any thread may use it."""

    def __init__(self, tokenizer: PreparedTokenizer, defaults: Defaults, model: LoadedModel) -> None:
        self.tokenizer = tokenizer.backend
        self.template = ChatTemplate(tokenizer)
        self.context = model.capacity.context
        self._vocabulary = model.vocabulary
        self._defaults = defaults
        longest_token = max(map(len, self.tokenizer.get_vocab()))
        self._max_characters = self.context * longest_token
        self._start_token = tokenizer.config.start_token
        self._end_tokens = self._in_vocabulary(_end_tokens(tokenizer, defaults, model))
        self._banned_tokens = self._in_vocabulary(defaults.suppress_tokens)
        added = self.tokenizer.get_added_tokens_decoder()
        self._special_tokens = {number: token.content for number, token in added.items() if token.special}
        self._grammars: Grammars | InvalidRequest  # or why this tokenizer can have none
        try:  # at the start, because this holds the GIL
            self._grammars = Grammars(self.tokenizer, model.vocabulary, self._end_tokens)
        except InvalidRequest as error:
            self._grammars = error

    def encode(self, text: str, add_special: bool = True, param: str = "prompt") -> list[int]:
        if len(text) > self._max_characters:
            raise InvalidRequest(
                f"{param} has {len(text)} characters, too many for the context of {self.context} tokens", param
            )
        if not is_text(text):
            raise InvalidRequest(f"{param} is not valid Unicode", param)
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special)  # without the GIL
        tokens: list[int] = encoding.ids
        if add_special and tokens[:2] == [self._start_token, self._start_token]:  # the text had its own
            return tokens[1:]
        return tokens

    def decode(self, tokens: Sequence[int], param: str = "prompt") -> str:
        self._check_tokens(tokens, param)
        (text,) = self.tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)  # without the GIL
        return str(text)

    def prompt_text(self, prompt: str | Sequence[int]) -> str:
        return prompt if isinstance(prompt, str) else self.decode(prompt)

    def offsets(self, prompt: str | Sequence[int]) -> list[int]:
        """Where each token of a prompt starts in its text. One that the tokenizer adds, such as a BOS, has no text."""
        if not isinstance(prompt, str):
            return self._offsets(prompt)
        tokens = self.encode(prompt)
        spelled = self.encode(prompt, add_special=False)
        offsets = [0] * _index_of(spelled, tokens)
        offsets += [min(offset, len(prompt)) for offset in self._offsets(spelled)]
        offsets += [len(prompt)] * (len(tokens) - len(offsets))
        return offsets[: len(tokens)]

    def _offsets(self, tokens: Sequence[int]) -> list[int]:
        detokenizer = Detokenizer(self.tokenizer, context=(), keep_special=True)
        lengths = [len(detokenizer.add(token)) for token in tokens[:-1]]
        return list(itertools.accumulate(lengths, initial=0))

    def token_bytes(self, token: int) -> bytes:
        if isinstance(self._grammars, InvalidRequest) or self._grammars.tokens.is_special_token(token):
            return str(self.tokenizer.decode([token], skip_special_tokens=False)).encode()
        return self._grammars.tokens.decode_bytes([token])

    def text_requests(
        self, prompt: str | Sequence[int], options: TextOptions, key: str = "", default_limit: int | None = None
    ) -> list[Request]:
        """One request for each of the `n` choices. `key` names the caller's API key."""
        tokens = self.encode(prompt, add_special=bool(prompt)) if isinstance(prompt, str) else list(prompt)
        limit = options.max_tokens
        if limit is None and default_limit:
            limit = max(default_limit, options.min_tokens)
            limit = max(1, min(limit, self.context - len(tokens)))
        grammar = _format_grammar(options)
        self._check_prompt(tokens, limit, "prompt")
        request = replace(
            self._request(tokens, limit, options, key),
            top_logprobs=options.logprobs,
            wants_prompt_logprobs=options.echo and options.logprobs is not None,
        )
        return self._choices(request, options, grammar)

    def chat_requests(self, options: ChatOptions, key: str = "") -> list[Request]:
        """As `text_requests`, for the prompt that the chat template writes."""
        prompt = self.template.render(options)
        tokens = self.encode(prompt, add_special=False, param="messages")  # the template writes them
        may_call = bool(options.callable_tools)
        grammar = self._call_grammar(options) if may_call else _format_grammar(options)
        self._check_prompt(tokens, options.token_limit, "messages")
        request = replace(
            self._request(tokens, options.token_limit, options, key),
            top_logprobs=options.top_logprobs if options.logprobs else None,
            keep_special=may_call,
            continues_prompt=options.structured_outputs is not None,
        )
        return self._choices(request, options, grammar)

    def _check_prompt(self, tokens: list[int], limit: int | None, param: str) -> None:
        if not tokens:
            raise InvalidRequest(f"{param} is empty", param)
        needed = 1 if limit is None else limit
        if len(tokens) + needed > self.context:
            asked = "" if limit is None else f" and max_tokens is {limit}"
            raise InvalidRequest(
                f"{param} has {len(tokens)} tokens{asked}, but the context is {self.context} tokens in all", param
            )
        self._check_tokens(tokens, param)

    def _request(self, tokens: list[int], limit: int | None, options: Options, key: str) -> Request:
        """What text and chat have in common, and every choice too."""
        self._check_tokens(list(options.logit_bias), "logit_bias")
        max_tokens = self._open_ended_limit(tokens) if limit is None else limit
        if options.min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens is over the {max_tokens} tokens that can be generated", "min_tokens")
        return Request(
            prompt=tokens,
            max_tokens=max_tokens,
            sampling=self._sampling(options),
            open_ended=limit is None,
            min_tokens=options.min_tokens,
            end_tokens=frozenset() if options.ignore_eos else self._end_tokens,
            stop=options.stop_strings,
            stop_specials=self._specials_in(options.stop_strings),
            banned_tokens=self._banned_tokens,
            caller=(key, options.user),
            bulk=options.service_tier == "flex",
            salt=json.dumps([key, options.cache_salt]).encode(),
        )

    def _open_ended_limit(self, prompt: list[int]) -> int:
        room = self.context - len(prompt)
        if self._defaults.max_new_tokens:
            return min(room, self._defaults.max_new_tokens)
        return room

    def _sampling(self, options: Options) -> SamplingParams:
        defaults = self._defaults
        return SamplingParams(
            temperature=_given_or(options.temperature, defaults.temperature),
            top_k=max(0, _given_or(options.top_k, defaults.top_k)),  # -1 is vLLM's 0
            top_p=_given_or(options.top_p, defaults.top_p),
            min_p=_given_or(options.min_p, defaults.min_p),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=_given_or(options.repetition_penalty, defaults.repetition_penalty),
            logit_bias=options.logit_bias,
        )

    def _choices(self, request: Request, options: Options, grammar: str | None) -> list[Request]:
        """`n` copies of the request, each with its own seed and its own place in the grammar."""
        if grammar and (options.min_tokens or options.ignore_eos):
            raise InvalidRequest(
                "min_tokens and ignore_eos cannot go with a schema, a grammar or tools, which decide the end"
            )
        if options.close_json and request.top_logprobs is not None:
            raise InvalidRequest(
                "close_json cannot go with logprobs, since the model does not choose the ending", "close_json"
            )
        schema_to_close = options.json_schema if options.close_json else None
        choices = []
        for index in range(options.n):
            seed = None if options.seed is None else f"{options.seed}/{index}"
            guide = self._compiler().guide(grammar, schema_to_close) if grammar else None
            choices.append(replace(request, sampling=replace(request.sampling, seed=seed), guide=guide))
        return choices

    def _specials_in(self, stops: Sequence[str]) -> dict[int, str]:
        return {token: text for stop in stops for token, text in self._special_tokens.items() if text in stop}

    def _in_vocabulary(self, tokens: Sequence[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if 0 <= token < self._vocabulary)

    def _check_tokens(self, tokens: Sequence[int], param: str) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self._vocabulary):
            raise InvalidRequest(f"{param} has a token outside the vocabulary of {self._vocabulary}", param)

    def _compiler(self) -> Grammars:
        if isinstance(self._grammars, InvalidRequest):
            raise InvalidRequest(str(self._grammars))
        return self._grammars

    def _call_grammar(self, options: ChatOptions) -> str:
        argument_rules = {function.name: _argument_rule(function) for function in options.callable_tools}
        is_special = self._compiler().tokens.is_special_token
        added = self.tokenizer.get_added_tokens_decoder()
        special_tokens = {token.content: number for number, token in added.items() if is_special(number)}
        json_rule = None if options.json_schema is None else lark.json_rule(options.json_schema)
        parallel = options.parallel_tool_calls and not isinstance(options.tool_choice, NamedTool)
        grammar = lark.CallGrammar(self.template.syntax, argument_rules, special_tokens, parallel)
        if options.tool_choice != "auto":
            return grammar.calls_only()
        if json_rule:
            return grammar.calls_or_json(json_rule)
        return grammar.prose_then_calls()


def _argument_rule(function: Function) -> str:
    if function.parameters.get("type", "object") != "object":
        raise InvalidRequest(f"the parameters of {function.name} must be of type 'object'", "tools")
    return lark.json_rule({"type": "object"} | function.parameters)


def _format_grammar(options: Options) -> str | None:
    """For `response_format` or `structured_outputs`."""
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


def _end_tokens(tokenizer: PreparedTokenizer, defaults: Defaults, model: LoadedModel) -> list[int]:
    """Three of a model's files may each name one, several or none."""
    tokens: list[int | None] = []
    for named in (defaults.eos_token_id, model.end_tokens, tokenizer.config.end_token):
        tokens += named if isinstance(named, list) else [named]
    return [token for token in tokens if token is not None]


def _index_of(part: list[int], whole: list[int]) -> int:
    """0 if it is not there."""
    for start in range(len(whole) - len(part) + 1):
        if whole[start : start + len(part)] == part:
            return start
    return 0


def _given_or(given: Number | None, default: Number) -> Number:
    return default if given is None else given
