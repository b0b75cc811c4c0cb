"""A generation's outputs in OpenAI's shapes: as chunks while they come, or whole at the end."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bentobelt.api.bodies import ChatBody, CompletionBody
from bentobelt.api.logprobs import LogprobWriter, PlacedToken, ShownTokens
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.completion import Collector

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

Json = dict[str, Any]
DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI has it
MAX_REPLY_ENTRIES = 2**20  # a token that is echoed or has a logprob is one, and so is each of its alternatives


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(collectors: Sequence[Collector], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    completions = [collector.completion for collector in collectors]
    prompt_tokens = 0
    cached_tokens = 0
    for first in range(0, len(completions), n):
        of_one_prompt = completions[first : first + n]
        prompt_tokens += of_one_prompt[0].prompt_tokens
        cached_tokens += min(each.cached_tokens for each in of_one_prompt)
    completion_tokens = sum(len(each.tokens) for each in completions)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def within_reply_limit(requests: list[Request], echo: bool, stream: bool) -> list[Request]:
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


class TextChoices:
    """The choices of a reply to /v1/completions. Making this tokenizes and compiles, which can be slow.

    A stream gives each output to `chunks`. A whole reply gives each to `collect`, then calls `take_whole`.
    """

    def __init__(self, body: CompletionBody, prompter: "Prompter", model: str, key: str) -> None:
        self._body = body
        self._writer = LogprobWriter(prompter.token_bytes)
        self.envelope = envelope("cmpl", "text_completion", model)
        requests = []
        for prompt in body.prompts:
            requests += prompter.text_requests(prompt, body, key, DEFAULT_COMPLETION_TOKENS)
        self.requests = within_reply_limit(requests, echo=body.echo, stream=body.stream)
        self.collectors = [Collector(request, keep_logprobs=False) for request in self.requests]
        self._prompt_texts = [prompter.prompt_text(prompt) for prompt in body.prompts]
        self._prompt_offsets = []
        if requests[0].wants_prompt_logprobs:
            self._prompt_offsets = [prompter.offsets(prompt) for prompt in body.prompts]
        self._shown = [
            ShownTokens(request, start=len(self._prompt_text(index)), keep_end_token=body.echo)
            for index, request in enumerate(self.requests)
        ]
        self._collected: dict[int, list[PlacedToken]] = defaultdict(list)

    def chunks(self, index: int, output: Output) -> list[Json]:
        collector = self.collectors[index]
        text = collector.add(output).text
        if collector.output_count == 1:
            text = self._echo(index) + text
        tokens = self._new_tokens(index, output)
        if text or tokens or output.finish:
            return [self._choice(index, text, tokens)]
        return []

    def collect(self, index: int, output: Output) -> None:
        self.collectors[index].add(output)
        self._collected[index] += self._new_tokens(index, output)

    def take_whole(self, index: int) -> Json:
        """It can be asked for once."""
        text = self._echo(index) + self.collectors[index].completion.text
        return self._choice(index, text, self._collected.pop(index, []))

    def _new_tokens(self, index: int, output: Output) -> list[PlacedToken]:
        """Those whose logprobs can be shown, once the collector has this output. The first brings the prompt's."""
        tokens = self._shown[index].add(output)
        if output.request.wants_prompt_logprobs and self.collectors[index].output_count == 1:
            logprobs = [None, *output.prompt_logprobs]
            offsets = self._prompt_offsets[index // self._body.n]
            return [*map(PlacedToken, output.request.prompt, logprobs, offsets), *tokens]
        return tokens

    def _prompt_text(self, index: int) -> str:
        return self._prompt_texts[index // self._body.n]

    def _echo(self, index: int) -> str:
        return self._prompt_text(index) if self._body.echo else ""

    def _choice(self, index: int, text: str, tokens: list[PlacedToken]) -> Json:
        return {
            "index": index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._writer.for_completion(tokens),
            "finish_reason": self.collectors[index].completion.finish_reason,
        }


class ChatChoices:
    """As TextChoices, for /v1/chat/completions. Making this renders the template as well."""

    def __init__(self, body: ChatBody, prompter: "Prompter", model: str, key: str) -> None:
        self._body = body
        self._writer = LogprobWriter(prompter.token_bytes)
        self.envelope = envelope("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model)
        self.requests = within_reply_limit(prompter.chat_requests(body, key), echo=False, stream=body.stream)
        syntax = prompter.template.syntax
        self.collectors = [Collector.for_chat(request, body, syntax, keep_logprobs=False) for request in self.requests]
        self._shown = [ShownTokens(request) for request in self.requests]
        self._collected: dict[int, list[PlacedToken]] = defaultdict(list)

    def chunks(self, index: int, output: Output) -> list[Json]:
        collector = self.collectors[index]
        delta = collector.add(output)
        tokens = self._shown[index].add(output)
        chunks = []
        if collector.output_count == 1:
            chunks.append(_chat_chunk(index, {"role": "assistant", "content": ""}))
        if delta.text or tokens:
            chunks.append(_chat_chunk(index, {"content": delta.text}, logprobs=self._logprobs(tokens)))
        for call in delta.tool_calls:
            chunks.append(_chat_chunk(index, {"tool_calls": [call]}))
        if output.finish:
            chunks.append(_chat_chunk(index, {}, finish_reason=collector.completion.finish_reason))
        return chunks

    def collect(self, index: int, output: Output) -> None:
        self.collectors[index].add(output)
        self._collected[index] += self._shown[index].add(output)

    def take_whole(self, index: int) -> Json:
        """It can be asked for once."""
        completion = self.collectors[index].completion
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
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
        return self._writer.for_chat(tokens) if self._body.logprobs else None


def _chat_chunk(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
