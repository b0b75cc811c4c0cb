"""Turning what a caller asked for into requests for the engine. It is slow, so it runs off the model's thread."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

from bentobelt.conversation.images import without_images
from bentobelt.conversation.messages import Conversation, Ending
from bentobelt.conversation.template import Prompt
from bentobelt.decoding.grammar import Guide, GuideRecipe
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.decoding.text import Detokenizer
from bentobelt.engine.images import PromptImages
from bentobelt.engine.messages import Request
from bentobelt.errors import InvalidRequest, PromptTooLong
from bentobelt.generation.chat import Chat, NewReader, Turn
from bentobelt.generation.defaults import Defaults
from bentobelt.generation.formats import Formats, format_recipe
from bentobelt.generation.images.prompts import ImagePrompter
from bentobelt.generation.options import Options, TextOptions
from bentobelt.loading.loader import ModelFacts
from bentobelt.loading.tokenizer import PreparedTokenizer
from bentobelt.textfiles import is_text

Number = TypeVar("Number", int, float)


class Prompter:
    """One model's tokenizer, chat template and grammars. Any thread may use it."""

    DEFAULTS: ClassVar[type[Defaults]] = Defaults

    def __init__(
        self,
        tokenizer: PreparedTokenizer,
        defaults: Defaults,
        model: ModelFacts,
        shields: bool,
        images: ImagePrompter | None = None,
    ) -> None:
        """Unless it `shields`, a control token that a message spells is read as that token."""
        self.tokenizer = tokenizer.backend
        self.context = model.context
        self._own_encode = tokenizer.own_encode
        self._vocabulary = model.vocabulary
        self._defaults = defaults
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))
        self._start_token = tokenizer.config.start_token
        self._end_tokens = self._in_vocabulary(_end_tokens(tokenizer, defaults, model))
        self._banned_tokens = self._in_vocabulary(defaults.suppress_tokens)
        self._formats = Formats(self.tokenizer, model.vocabulary, self._end_tokens)
        self._images = images
        self._why_no_images = f", since {model.why_no_images}" if model.why_no_images else ""
        self.chat = None
        if tokenizer.config.templates:
            self.chat = Chat(
                tokenizer, self._formats, self._end_tokens, shields, images.placeholder if images else None
            )
        self._chat_end_tokens = self._end_tokens
        if self.chat and (more := self._in_vocabulary(self.chat.end_tokens)):
            self._chat_end_tokens |= more
            self._formats.end_also_at(more)
        marks = self.chat.markers.marks if self.chat else {}
        added = self.tokenizer.get_added_tokens_decoder()
        self._special_tokens = {
            number: token.content for number, token in added.items() if token.special or number in marks
        }

    def encode(self, text: str, add_special: bool = True, param: str = "prompt") -> list[int]:
        self._check_length(len(text), param)
        if not is_text(text):
            raise InvalidRequest(f"{param} is not valid Unicode", param)
        if self._own_encode:
            return self._own_encode(text, add_special_tokens=add_special, verbose=False)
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
        if self._formats.is_text(token):
            return self._formats.grammars.tokens.decode_bytes([token])
        return str(self.tokenizer.decode([token], skip_special_tokens=False)).encode()

    def guide(self, recipe: GuideRecipe) -> Guide:
        return self._formats.grammars.guide(recipe)

    def text_requests(
        self, prompt: str | Sequence[int], options: TextOptions, key: str = "", default_limit: int | None = None
    ) -> list[Request]:
        """One request for each of the `n` choices. `key` names the caller's API key."""
        if options.num_beams not in (None, 1):
            raise InvalidRequest("num_beams: beam search is only for encoder-decoders, such as T5", "num_beams")
        tokens = self.encode(prompt, add_special=bool(prompt)) if isinstance(prompt, str) else list(prompt)
        limit = options.max_tokens
        if limit is None and default_limit:
            limit = max(default_limit, options.min_tokens)
            limit = max(1, min(limit, self.context - len(tokens)))
        self._check_prompt(tokens, limit, "prompt")
        request = replace(
            self._request(tokens, limit, options, key, self._end_tokens),
            top_logprobs=options.logprobs,
            wants_prompt_logprobs=options.echo and options.logprobs is not None,
        )
        return self._choices(request, options, format_recipe(options))

    def chat_tokens(self, conversation: Conversation) -> list[int]:
        _, tokens, _ = self._write(self._chat_for(conversation), conversation, salt=None)
        return tokens

    def chat_requests(
        self,
        conversation: Conversation,
        options: Options,
        key: str = "",
        top_logprobs: int | None = None,
        limit_is_cap: bool = False,
    ) -> list[Request]:
        """As `text_requests`, for a turn of a conversation. A limit that is a cap is cut to what the context leaves."""
        chat = self._chat_for(conversation)
        prompt, tokens, images = self._write(chat, conversation, _salt(key, options))
        limit = options.token_limit
        if limit_is_cap and limit:
            limit = max(1, min(limit, self.context - len(tokens)))
        self._check_prompt(tokens, limit, "messages")
        turn = Turn(chat, conversation, prompt, options)
        request = self._request(tokens, limit, options, key, self._chat_end_tokens)
        request = replace(
            request,
            open_ended=request.open_ended or limit_is_cap,
            top_logprobs=top_logprobs,
            continues_prompt=options.structured_outputs is not None or conversation.ending is Ending.CONTINUED,
            prediction=self._prediction(options.predicted_text),
            reasoning_limit=turn.reasoning_limit(),
            images=images,
        )
        return self._choices(request, options, turn.guide_recipe(), turn.readers())

    def _write(
        self, chat: Chat, conversation: Conversation, salt: bytes | None
    ) -> tuple[Prompt, list[int], PromptImages | None]:
        if self._images is None and conversation.images:
            conversation = without_images(conversation, self._why_no_images)
        prompt = chat.template.write(conversation)
        if self._images and prompt.images:
            return prompt, *self._images.encode(prompt.text, prompt.images, chat.encode, self.context, salt)
        return prompt, chat.encode(prompt.text), None

    def _chat_for(self, conversation: Conversation) -> Chat:
        if self.chat is None:
            raise InvalidRequest(
                "this model has no chat template: use /v1/completions, or give it one with the setting chat_template",
                "messages",
            )
        self._check_length(conversation.characters, "messages")
        return self.chat

    def _prediction(self, text: str) -> list[int]:
        """No more of it than an output could be."""
        if not text:
            return []
        tokens = self.encode(text[: self.context * self._longest_token], add_special=False, param="prediction")
        return [token for token in tokens[: self.context] if token < self._vocabulary]

    def _check_length(self, characters: int, param: str) -> None:
        """Before the text is encoded, which would take long."""
        if characters > self.context * self._longest_token:
            message = f"{param} has {characters} characters, too many for the context of {self.context} tokens"
            raise PromptTooLong(message, param, math.ceil(characters / self._longest_token), self.context)

    def _check_prompt(self, tokens: list[int], limit: int | None, param: str) -> None:
        if not tokens:
            raise InvalidRequest(f"{param} is empty", param)
        needed = 1 if limit is None else limit
        if len(tokens) + needed > self.context:
            asked = "" if limit is None else f" and max_tokens is {limit}"
            message = f"{param} has {len(tokens)} tokens{asked}, but the context is {self.context} tokens in all"
            raise PromptTooLong(message, param, len(tokens), self.context)
        self._check_tokens(tokens, param)

    def _request(
        self, tokens: list[int], limit: int | None, options: Options, key: str, end_tokens: frozenset[int]
    ) -> Request:
        """What text and chat have in common, and every choice too."""
        self._check_tokens(list(options.logit_bias), "logit_bias")
        self._check_tokens(options.stop_token_ids, "stop_token_ids")
        if options.ignore_eos:
            end_tokens = frozenset()
        room = self.context - len(tokens)
        max_tokens = min(room, self._defaults.max_new_tokens or room) if limit is None else limit
        if options.min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens is over the {max_tokens} tokens that can be generated", "min_tokens")
        return Request(
            prompt=tokens,
            max_tokens=max_tokens,
            sampling=self._sampling(options),
            open_ended=limit is None,
            min_tokens=options.min_tokens,
            end_tokens=end_tokens.union(options.stop_token_ids),
            stop=options.stop_strings,
            stop_specials=self._specials_in(options.stop_strings),
            banned_tokens=self._banned_tokens,
            caller=(key, options.user),
            bulk=options.service_tier == "flex",
            salt=_salt(key, options),
        )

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

    def _choices(
        self, request: Request, options: Options, recipe: GuideRecipe | None, new_reader: NewReader | None = None
    ) -> list[Request]:
        """`n` copies of the request, each with its own seed, and its own place in the grammar and the syntax."""
        if recipe and (options.min_tokens or options.ignore_eos):
            raise InvalidRequest(
                "min_tokens and ignore_eos cannot go with a schema, a grammar or tools, which decide the end"
            )
        if options.close_json and request.top_logprobs is not None:
            raise InvalidRequest(
                "close_json cannot go with logprobs, since the model does not choose the ending", "close_json"
            )
        choices = []
        for index in range(options.n):
            seed = None if options.seed is None else f"{options.seed}/{index}"
            choice = replace(
                request,
                sampling=replace(request.sampling, seed=seed),
                guide=self.guide(recipe) if recipe else None,
                reader=new_reader() if new_reader else None,
            )
            choices.append(choice)
        return choices

    def _specials_in(self, stops: Sequence[str]) -> dict[int, str]:
        return {token: text for stop in stops for token, text in self._special_tokens.items() if text in stop}

    def _in_vocabulary(self, tokens: Iterable[int]) -> frozenset[int]:
        return frozenset(token for token in tokens if 0 <= token < self._vocabulary)

    def _check_tokens(self, tokens: Sequence[int], param: str) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self._vocabulary):
            raise InvalidRequest(f"{param} has a token outside the vocabulary of {self._vocabulary}", param)


def _salt(key: str, options: Options) -> bytes:
    return json.dumps([key, options.cache_salt]).encode()


def _end_tokens(tokenizer: PreparedTokenizer, defaults: Defaults, model: ModelFacts) -> list[int]:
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
