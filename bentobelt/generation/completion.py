"""Collecting a request's outputs. A whole reply is a stream, collected."""

import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bentobelt.conversation.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from bentobelt.engine.messages import Output, Request

if TYPE_CHECKING:
    from bentobelt.decoding.logprobs import Logprob


@dataclass
class Completion:
    """One generated text. `tool_calls` are in OpenAI's shape; each of `logprobs` has `token`, `logprob` and `top`."""

    text: str = ""
    finish_reason: str | None = None
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    logprobs: list["Logprob"] = field(default_factory=list)
    prompt_logprobs: list["Logprob"] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    parsed: Any = None
    error: Exception | None = None
    reasoning: str = ""


class Collector:
    """Adds one request's outputs up to its `completion`."""

    def __init__(self, request: Request, keep_logprobs: bool = True) -> None:
        self.completion = Completion(prompt_tokens=len(request.read))
        self.output_count = 0
        self.reasoning_tokens = 0
        self.accepted_predictions = 0
        self.rejected_predictions = 0
        self._keep_logprobs = keep_logprobs
        self._ends_with_whole_call = False  # a stop string can cut a call's arguments short

    def add(self, output: Output) -> None:
        for event in output.events:
            self._add_event(event)
        self.output_count += 1
        self.reasoning_tokens = output.reasoning_tokens
        self.accepted_predictions += output.accepted_predictions
        self.rejected_predictions += output.rejected_predictions
        completion = self.completion
        completion.tokens += output.tokens
        if self._keep_logprobs:
            completion.logprobs += output.logprobs
            completion.prompt_logprobs += output.prompt_logprobs
        completion.cached_tokens = output.cached_tokens
        completion.finish_reason = output.finish
        if output.finish == "stop" and self._ends_with_whole_call:
            completion.finish_reason = "tool_calls"
        completion.error = output.error

    def _add_event(self, event: Event) -> None:
        completion = self.completion
        match event:
            case Text(text):
                completion.text += text
            case Reasoning(text):
                completion.reasoning += text
            case CallStart(name):
                function = {"name": name, "arguments": ""}
                completion.tool_calls.append({"id": new_id("call"), "type": "function", "function": function})
            case Arguments(text):
                completion.tool_calls[-1]["function"]["arguments"] += text
        self._ends_with_whole_call = isinstance(event, CallEnd)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
