"""POST /v1/chat/completions."""

from collections import defaultdict
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from bentobelt.api.choices import Choices, ChoicesBody, Json, envelope
from bentobelt.api.logprobs import LogprobWriter, PlacedToken, ShownTokens
from bentobelt.conversation.events import Arguments, CallStart, Reasoning
from bentobelt.engine.messages import Output
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.turn_fields import OpenAIHints
from bentobelt.generation.validation import Hint

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter


class ChatBody(ChatOptions, ChoicesBody, OpenAIHints):
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)
    verbosity: Hint = None


class ChatChoices(Choices):
    def __init__(self, body: ChatBody, prompter: "Prompter", model: str, key: str) -> None:
        requests = prompter.chat_requests(body.conversation(), body, key, body.alternatives)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, requests, envelope("chatcmpl", kind, model))
        self._writer = LogprobWriter(prompter.token_bytes) if body.logprobs else None
        self._shown = [ShownTokens(request) for request in self.requests]
        self._collected: dict[int, list[PlacedToken]] = defaultdict(list)

    def chunks(self, index: int, output: Output) -> list[Json]:
        collector = self.collectors[index]
        tokens = self._shown[index].add(output)
        text = output.text
        chunks = []
        if collector.output_count == 1:
            chunks.append(_chunk(index, {"role": "assistant", "content": ""}))
        if reasoning := "".join([event.text for event in output.events if isinstance(event, Reasoning)]):
            chunks.append(_chunk(index, _reasoning_fields(reasoning)))
        if text or tokens:
            chunks.append(_chunk(index, {"content": text}, logprobs=self._logprobs(tokens)))
        if calls := collector.completion.tool_calls:
            chunks += [_chunk(index, {"tool_calls": [piece]}) for piece in _call_pieces(output, calls)]
        if output.finish:
            chunks.append(_chunk(index, {}, finish_reason=collector.completion.finish_reason))
        return chunks

    def collect(self, index: int, output: Output) -> None:
        self.collectors[index].add(output)
        self._collected[index] += self._shown[index].add(output)

    def take_whole(self, index: int) -> Json:
        completion = self.collectors[index].completion
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message |= _reasoning_fields(completion.reasoning)
        if completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = completion.tool_calls
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(self._collected.pop(index, [])),
            "finish_reason": completion.finish_reason,
        }

    def _logprobs(self, tokens: list[PlacedToken]) -> Json | None:
        return self._writer.for_chat(tokens) if self._writer else None


def _reasoning_fields(text: str) -> Json:
    """Clients read either."""
    return {"reasoning": text, "reasoning_content": text}


def _call_pieces(output: Output, calls: list[Json]) -> list[Json]:
    """What the output adds to the calls, which already hold it."""
    index = len(calls) - 1 - sum(isinstance(event, CallStart) for event in output.events)
    pieces = []
    for event in output.events:
        if isinstance(event, CallStart):
            index += 1
            pieces.append(calls[index] | {"index": index, "function": {"name": event.name, "arguments": ""}})
        elif isinstance(event, Arguments):
            pieces.append({"index": index, "function": {"arguments": event.text}})
    return pieces


def _chunk(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
