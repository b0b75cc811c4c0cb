"""Turning what a caller asked for into requests for the engine. It is slow, so it runs off the model's thread."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.decoding import grammar, tools
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.decoding.text import Detokenizer
from bentobelt.engine.messages import Request
from bentobelt.errors import InvalidRequest, StartupError, brief
from bentobelt.generation.defaults import Defaults
from bentobelt.generation.options import ChatOptions, Options, TextOptions
from bentobelt.generation.templates import ChatTemplate
from bentobelt.models.loading import LoadedModel
from bentobelt.textfiles import is_text

MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    location = checkpoint.location
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(**checkpoint.pretrained(), trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError, TypeError) as error:
        raise StartupError(f"cannot load the tokenizer of {location!r}: {brief(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise StartupError(f"cannot serve {location!r}: it has no tokenizer that the tokenizers library can run")
    return tokenizer


class Prompter:
    def __init__(self, tokenizer: Any, defaults: Defaults, model: LoadedModel) -> None:
        self.tokenizer = tokenizer.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.template = ChatTemplate(tokenizer)
        self.context, self._vocabulary = model.capacity.context, model.vocabulary
        self._start_token = tokenizer.bos_token_id
        self._longest_text = self.context * max(map(len, self.tokenizer.get_vocab()))
        self._defaults = defaults
        self._banned_tokens = frozenset(token for token in defaults.suppress_tokens if 0 <= token < model.vocabulary)
        added = self.tokenizer.get_added_tokens_decoder()
        self._special_tokens = {number: token.content for number, token in added.items() if token.special}
        ends = (
            defaults.eos_token_id,
            getattr(model.config.get_text_config(), "eos_token_id", None),
            tokenizer.eos_token_id,
        )
        listed = (token for each in ends for token in (each if isinstance(each, list) else [each]))
        self._end_tokens = frozenset(token for token in listed if token is not None and 0 <= token < model.vocabulary)
        self._grammars: grammar.Grammars | InvalidRequest
        try:  # now, because this holds the GIL
            self._grammars = grammar.Grammars(self.tokenizer, model.vocabulary, self._end_tokens)
        except InvalidRequest as error:
            self._grammars = error

    def encode(self, text: str, add_special: bool = True, param: str = "prompt") -> list[int]:
        if len(text) > self._longest_text:
            raise InvalidRequest(
                f"{param} has {len(text)} characters, too many for the context of {self.context} tokens", param
            )
        if not is_text(text):
            raise InvalidRequest(f"{param} is not valid Unicode", param)
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special)  # without the GIL
        tokens: list[int] = encoding.ids
        return tokens[1:] if add_special and tokens[:2] == [self._start_token] * 2 else tokens

    def decode(self, tokens: Sequence[int], param: str = "prompt") -> str:
        self._check_tokens(tokens, param)
        return str(self.tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])  # without the GIL

    def offsets(self, prompt: str | Sequence[int]) -> list[int]:
        """Where each token of a prompt starts in its text. One that the tokenizer adds, such as a BOS, has no text."""
        if not isinstance(prompt, str):
            return self._offsets(prompt)
        tokens = self.encode(prompt)
        spelled = self.encode(prompt, add_special=False)
        added = range(len(tokens) - len(spelled) + 1)
        before = next((count for count in added if tokens[count : count + len(spelled)] == spelled), 0)
        offsets = [0] * before + [min(offset, len(prompt)) for offset in self._offsets(spelled)]
        return (offsets + [len(prompt)] * len(tokens))[: len(tokens)]

    def _offsets(self, tokens: Sequence[int]) -> list[int]:
        detokenizer = Detokenizer(self.tokenizer, (), keep_special=True)
        return list(itertools.accumulate((len(detokenizer.add(token)) for token in tokens[:-1]), initial=0))

    def token_bytes(self, token: int) -> bytes:
        if isinstance(self._grammars, InvalidRequest) or self._grammars.tokens.is_special_token(token):
            return str(self.tokenizer.decode([token], skip_special_tokens=False)).encode()
        return self._grammars.tokens.decode_bytes([token])

    def text_requests(
        self, prompt: str | Sequence[int], options: TextOptions, key: str = "", default_length: int | None = None
    ) -> list[Request]:
        """One request for each of the `n` choices."""
        tokens = self.encode(prompt, add_special=bool(prompt)) if isinstance(prompt, str) else list(prompt)
        length = options.max_tokens
        if length is None and default_length:
            length = max(1, min(max(default_length, options.min_tokens), self.context - len(tokens)))
        scoring = {
            "top_logprobs": options.logprobs,
            "wants_prompt_logprobs": options.echo and options.logprobs is not None,
        }
        return self._requests(tokens, "prompt", options, length, _grammar(options), key, **scoring)

    def chat_requests(self, options: ChatOptions, key: str = "") -> list[Request]:
        prompt = self.template.render(options)
        tokens = self.encode(prompt, add_special=False, param="messages")  # the template writes them
        length = options.max_tokens if options.max_completion_tokens is None else options.max_completion_tokens
        source = self._call_grammar(options) if options.callable_tools else _grammar(options)
        extra = {"keep_special": bool(options.callable_tools), "continues_prompt": bool(options.structured_outputs)}
        return self._requests(
            tokens,
            "messages",
            options,
            length,
            source,
            key,
            top_logprobs=options.top_logprobs if options.logprobs else None,
            **extra,
        )

    def _requests(
        self,
        tokens: list[int],
        param: str,
        options: Options,
        length: int | None,
        source: str | None,
        key: str,
        **extra: Any,
    ) -> list[Request]:
        room = self.context - len(tokens)
        if not tokens:
            raise InvalidRequest(f"{param} is empty", param)
        if room < (1 if length is None else length):
            asked = "" if length is None else f" and max_tokens is {length}"
            raise InvalidRequest(
                f"{param} has {len(tokens)} tokens{asked}, but the context is {self.context} tokens in all", param
            )
        self._check_tokens(tokens, param)
        self._check_tokens(list(options.logit_bias), "logit_bias")
        most = min(room, self._defaults.max_new_tokens or room) if length is None else length
        if options.min_tokens > most:
            raise InvalidRequest(f"min_tokens is over the {most} tokens that can be generated", "min_tokens")
        if source and (options.min_tokens or options.ignore_eos):
            raise InvalidRequest(
                "min_tokens and ignore_eos cannot go with a schema, a grammar or tools, which decide the end"
            )
        if options.close_json and extra["top_logprobs"] is not None:
            raise InvalidRequest(
                "close_json cannot go with logprobs, since the model does not choose the ending", "close_json"
            )
        chosen = self._defaults.model_dump(include=set(MODEL_DEFAULTS))
        chosen |= options.model_dump(include=set(MODEL_DEFAULTS), exclude_none=True)
        chosen |= {
            "top_k": max(0, chosen["top_k"]),
            **options.model_dump(include={"presence_penalty", "frequency_penalty", "logit_bias"}),
        }
        stops = [options.stop] if isinstance(options.stop, str) else options.stop
        request = Request(
            tokens,
            most,
            SamplingParams(**chosen),
            open_ended=length is None,
            min_tokens=options.min_tokens,
            end_tokens=frozenset() if options.ignore_eos else self._end_tokens,
            stop=stops,
            stop_specials=self._specials_in(stops),
            banned_tokens=self._banned_tokens,
            caller=(key, options.user),
            bulk=options.service_tier == "flex",
            salt=json.dumps([key, options.cache_salt]).encode(),
            **extra,
        )
        seeds = [None if options.seed is None else f"{options.seed}/{choice}" for choice in range(options.n)]
        to_close = options.json_schema if options.close_json else None
        guides = [self._compiler().guide(source, to_close) if source else None for _ in seeds]
        return [
            replace(request, sampling=replace(request.sampling, seed=seed), guide=guide)
            for seed, guide in zip(seeds, guides, strict=True)
        ]

    def _specials_in(self, stops: Sequence[str]) -> dict[int, str]:
        return {token: text for stop in stops for token, text in self._special_tokens.items() if text in stop}

    def _check_tokens(self, tokens: Sequence[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise InvalidRequest(f"{param} has a token outside the vocabulary of {self._vocabulary}", param)

    def _compiler(self) -> grammar.Grammars:
        if isinstance(self._grammars, InvalidRequest):
            raise InvalidRequest(str(self._grammars))
        return self._grammars

    def _call_grammar(self, options: ChatOptions) -> str:
        rules = {}
        for function in options.callable_tools:
            if function.parameters.get("type", "object") != "object":
                raise InvalidRequest(f"the parameters of {function.name} must be of type 'object'", "tools")
            rules[function.name] = grammar.json_rule({"type": "object"} | function.parameters)
        added, is_special = self.tokenizer.get_added_tokens_decoder(), self._compiler().tokens.is_special_token
        special = {token.content: number for number, token in added.items() if is_special(number)}
        answer = "" if options.json_schema is None else grammar.json_rule(options.json_schema)
        several = options.parallel_tool_calls and isinstance(options.tool_choice, str)
        return tools.call_grammar(
            self.template.syntax,
            rules,
            special,
            several=several,
            otherwise=answer if options.tool_choice == "auto" else None,
        )


def _grammar(options: Options) -> str | None:
    structure = options.structured_outputs
    if options.json_schema is not None:
        return grammar.from_schema(options.json_schema)
    if structure is None:
        return None
    if structure.choice:
        return grammar.from_choices(structure.choice)
    return (
        grammar.from_regex(structure.regex)
        if structure.regex is not None
        else grammar.from_lark(structure.grammar or " ")
    )
