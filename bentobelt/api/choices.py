"""What OpenAI's completions and chat have in common: choices, as chunks while they come or whole at the end."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import model_validator
from pydantic_core import to_json
from starlette.responses import Response

from bentobelt.api.body import Body
from bentobelt.api.writer import Writer
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.completion import Collector
from bentobelt.generation.options import Options
from bentobelt.generation.validation import Fields
from bentobelt.serving.http import replies

Json = dict[str, Any]
MAX_REPLY_ENTRIES = 2**20  # a token that is echoed or has a logprob is one, and so is each of its alternatives


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # a hint


class ChoicesBody(Options, Body):
    stream: bool = False
    stream_options: StreamOptions | None = None

    @model_validator(mode="after")
    def _options_need_a_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self


class Choices(Writer):
    def __init__(self, body: ChoicesBody, requests: list[Request], envelope: Json, echo: bool = False) -> None:
        self.requests = _within_reply_limit(requests, echo, body.stream)
        self.collectors = [Collector(request, keep_logprobs=False) for request in self.requests]
        self._n = body.n
        self._has_prediction = bool(body.predicted_text)
        self._stream_options = body.stream_options or StreamOptions()
        self._envelope = envelope
        if self._stream_options.include_usage:
            self._envelope = envelope | {"usage": None}

    @abstractmethod
    def chunks(self, index: int, output: Output) -> list[Json]:
        """Its collector has had the output."""

    @abstractmethod
    def take_whole(self, index: int) -> Json:
        """It can be asked for once."""

    def events(self, index: int, output: Output) -> list[bytes]:
        self.collectors[index].add(output)
        envelope = self._envelope
        if self._stream_options.continuous_usage_stats:  # of this choice alone, as vLLM has it
            envelope = envelope | {"usage": _usage([self.collectors[index]], 1, self._has_prediction)}
        return [replies.event(to_json(envelope | {"choices": [chunk]})) for chunk in self.chunks(index, output)]

    def last_events(self) -> list[bytes]:
        done = replies.event(b"[DONE]")
        if not self._stream_options.include_usage:
            return [done]
        usage = _usage(self.collectors, self._n, self._has_prediction)
        return [replies.event(to_json(self._envelope | {"choices": [], "usage": usage})), done]

    def whole(self) -> Response:
        head = self._envelope | {"usage": _usage(self.collectors, self._n, self._has_prediction)}
        return replies.listing(head, "choices", map(self.take_whole, range(len(self.requests))))


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def _usage(collectors: Sequence[Collector], n: int, has_prediction: bool) -> Json:
    """A prompt counts once, however many choices it has."""
    completions = [collector.completion for collector in collectors]
    prompt_tokens = 0
    cached_tokens = 0
    for first in range(0, len(completions), n):
        of_one_prompt = completions[first : first + n]
        prompt_tokens += of_one_prompt[0].prompt_tokens
        cached_tokens += min(each.cached_tokens for each in of_one_prompt)
    completion_tokens = sum(len(each.tokens) for each in completions)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    details = {
        "reasoning_tokens": sum(each.reasoning_tokens for each in collectors),
        "accepted_prediction_tokens": sum(each.accepted_predictions for each in collectors),
        "rejected_prediction_tokens": sum(each.rejected_predictions for each in collectors),
    }
    if has_prediction or details["reasoning_tokens"]:
        usage["completion_tokens_details"] = details
    return usage


def _within_reply_limit(requests: list[Request], echo: bool, stream: bool) -> list[Request]:
    """Refuses a reply that could hold too much, or shortens outputs that have no stated length to fit.

    A stream's output is not counted, since it is never held whole.
    """
    alternatives = requests[0].top_logprobs
    entries_per_token = 1 + (alternatives or 0)
    room = MAX_REPLY_ENTRIES // entries_per_token
    if echo:
        room -= sum(len(request.prompt) for request in requests)
    if alternatives is not None and not stream:
        if requests[0].open_ended:
            limit = max(1, requests[0].min_tokens, room // len(requests))
            requests = [replace(request, max_tokens=min(request.max_tokens, limit)) for request in requests]
        room -= sum(request.max_tokens for request in requests)
    if room < 0:
        raise InvalidRequest(
            f"the reply could be over the limit of {MAX_REPLY_ENTRIES} echoed tokens and log probabilities: "
            "ask for fewer choices, tokens or alternatives",
            "logprobs" if alternatives is not None else "echo",
        )
    return requests
