"""A generation's outputs in OpenAI's shapes: as chunks while they come, or whole at the end."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bentobelt.api.bodies import ChatBody, CompletionBody
from bentobelt.api.logprobs import Scored, ShownTokens, Spelling
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.completion import Collector

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

Json = dict[str, Any]
DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI has it
MAX_REPLY_ENTRIES = 2**20  # a token that is echoed or scored is one, and so is each of its alternatives


def envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(collectors: Sequence[Collector], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    results = [collector.completion for collector in collectors]
    prompt, output = sum(each.prompt_tokens for each in results[::n]), sum(len(each.tokens) for each in results)
    cached = sum(min(each.cached_tokens for each in results[first : first + n]) for first in range(0, len(results), n))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def within_reply_limit(requests: list[Request], echo: bool, stream: bool) -> list[Request]:
    """Refuses a reply that could hold too much, or shortens outputs that have no stated length to fit.

    A stream's output is not counted, since it is never held whole.
    """
    alternatives = requests[0].top_logprobs
    room = MAX_REPLY_ENTRIES // (1 + (alternatives or 0))
    if echo:
        room -= sum(len(request.prompt) for request in requests)
    if alternatives is not None and not stream:
        if requests[0].open_ended:
            most = max(1, requests[0].min_tokens, room // len(requests))
            requests = [replace(request, max_tokens=min(request.max_tokens, most)) for request in requests]
        room -= sum(request.max_tokens for request in requests)
    if room < 0:
        raise InvalidRequest(
            f"the reply could be over the limit of {MAX_REPLY_ENTRIES} echoed tokens and log probabilities: "
            "ask for fewer choices, tokens or alternatives",
            "logprobs" if alternatives is not None else "echo",
        )
    return requests


class TextChoices:
    """Making one tokenizes and compiles, which can be slow."""

    def __init__(self, body: CompletionBody, prompter: "Prompter", model: str, key: str) -> None:
        self._body = body
        self._spelling = Spelling(prompter.token_bytes)
        self.envelope = envelope("cmpl", "text_completion", model)
        prompts = body.prompts
        requests = [
            each for prompt in prompts for each in prompter.text_requests(prompt, body, key, DEFAULT_COMPLETION_TOKENS)
        ]
        self.requests = within_reply_limit(requests, body.echo, body.stream)
        self.collectors = [Collector(request, keep_scores=False) for request in self.requests]
        self._prompts = [prompt if isinstance(prompt, str) else prompter.decode(prompt) for prompt in prompts]
        self._prompt_offsets = [prompter.offsets(prompt) for prompt in prompts if requests[0].wants_prompt_logprobs]
        self._shown = [
            ShownTokens(request, len(self._prompts[index // body.n]), keep_end_token=body.echo)
            for index, request in enumerate(self.requests)
        ]
        self._collected: list[list[Scored]] = [[] for _ in self.requests]

    def chunks(self, index: int, output: Output) -> list[Json]:
        first = not self.collectors[index].outputs
        text, scored = self._add(index, output)
        choice = self._choice(index, first, text, scored)
        return [choice] if choice["text"] or scored or output.finish else []

    def collect(self, index: int, output: Output) -> None:
        self._collected[index] += self._add(index, output)[1]

    def whole(self, index: int) -> Json:
        """It can be asked for once."""
        scored, self._collected[index] = self._collected[index], []
        return self._choice(index, True, self.collectors[index].completion.text, scored)

    def _add(self, index: int, output: Output) -> tuple[str, list[Scored]]:
        scored = []
        if output.request.wants_prompt_logprobs and not self.collectors[index].outputs:
            offsets = self._prompt_offsets[index // self._body.n]
            scored = list(map(Scored, output.request.prompt, [None, *output.prompt_logprobs], offsets))
        text, _ = self.collectors[index].add(output)
        return text, scored + self._shown[index].add(output)

    def _choice(self, index: int, first: bool, text: str, scored: list[Scored]) -> Json:
        return {
            "index": index,
            "text": self._prompts[index // self._body.n] + text if first and self._body.echo else text,
            "logprobs": None if self._body.logprobs is None else self._spelling.for_completion(scored),
            "finish_reason": self.collectors[index].completion.finish_reason,
        }


class ChatChoices:
    """Making one renders, tokenizes and compiles, which can be slow."""

    def __init__(self, body: ChatBody, prompter: "Prompter", model: str, key: str) -> None:
        self._body = body
        self._spelling = Spelling(prompter.token_bytes)
        self.envelope = envelope("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model)
        self.requests = within_reply_limit(prompter.chat_requests(body, key), echo=False, stream=body.stream)
        syntax = prompter.template.syntax
        self.collectors = [Collector.for_chat(request, body, syntax, keep_scores=False) for request in self.requests]
        self._shown = [ShownTokens(request) for request in self.requests]
        self._collected: list[list[Scored]] = [[] for _ in self.requests]

    def chunks(self, index: int, output: Output) -> list[Json]:
        collector = self.collectors[index]
        text, calls = collector.add(output)
        scored = self._shown[index].add(output)
        blank = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        chunks = [blank | {"delta": {"role": "assistant", "content": ""}}] if collector.outputs == 1 else []
        if text or scored:
            chunks.append(blank | {"delta": {"content": text}, "logprobs": self._logprobs(scored)})
        chunks += [blank | {"delta": {"tool_calls": [call]}} for call in calls]
        return [*chunks, blank | {"finish_reason": collector.completion.finish_reason}] if output.finish else chunks

    def collect(self, index: int, output: Output) -> None:
        self.collectors[index].add(output)
        self._collected[index] += self._shown[index].add(output)

    def whole(self, index: int) -> Json:
        """It can be asked for once."""
        result = self.collectors[index].completion
        scored, self._collected[index] = self._collected[index], []
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": result.tool_calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(scored),
            "finish_reason": result.finish_reason,
        }

    def _logprobs(self, scored: list[Scored]) -> Json | None:
        return self._spelling.for_chat(scored) if self._body.logprobs else None
