"""A generation's outputs in OpenAI's shapes: as chunks while they come, or whole at the end."""

import secrets
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bentobelt.api.bodies import ChatBody, CompletionBody
from bentobelt.engine.messages import Output
from bentobelt.generation.completion import Collector

if TYPE_CHECKING:
    from bentobelt.decoding.sampling import Score
    from bentobelt.generation.prompter import Prompter

Json = dict[str, Any]
DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI has it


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


def _token_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


class TextChoices:
    """Making one tokenizes and compiles, which can be slow."""

    def __init__(self, body: CompletionBody, prompter: "Prompter", model: str, key: str) -> None:
        self._body, self._prompter, prompts = body, prompter, body.prompts
        self.envelope = envelope("cmpl", "text_completion", model)
        self.requests = [
            each for prompt in prompts for each in prompter.text_requests(prompt, body, key, DEFAULT_COMPLETION_TOKENS)
        ]
        self.collectors = [Collector(request) for request in self.requests]
        self._prompts = [prompt if isinstance(prompt, str) else prompter.decode(prompt) for prompt in prompts]
        self._offsets = [0 if body.echo else len(self._prompts[index // body.n]) for index in range(len(self.requests))]

    def chunks(self, index: int, output: Output) -> list[Json]:
        first = not self.collectors[index].outputs
        text, _ = self.collectors[index].add(output)
        choice = self._choice(index, first, text, [*output.prompt_scores, *output.scores])
        return [choice] if choice["text"] or output.scores or output.finish else []

    def whole(self, index: int) -> Json:
        result = self.collectors[index].completion
        return self._choice(index, True, result.text, [*result.prompt_logprobs, *result.logprobs])

    def _choice(self, index: int, first: bool, text: str, scores: list["Score"]) -> Json:
        echo = first and self._body.echo
        return {
            "index": index,
            "text": self._prompts[index // self._body.n] + text if echo else text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(index, scores, echo),
            "finish_reason": self.collectors[index].completion.finish_reason,
        }

    def _logprobs(self, index: int, scores: list["Score"], echo: bool) -> Json:
        """Nothing comes before a prompt's first token, so it has no score."""
        raw, blank = self._prompter.token_bytes, [None] * echo
        tokens = [raw(token) for token in (*self.requests[index].prompt[:echo], *(score.token for score in scores))]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token)  # the characters that start in it
        tops = [
            {_token_text(raw(token)): value for token, value in reversed([*score.top, (score.token, score.logprob)])}
            for score in scores
        ]
        return {
            "tokens": list(map(_token_text, tokens)),
            "token_logprobs": [*blank, *(score.logprob for score in scores)],
            "top_logprobs": [*blank, *(dict(sorted(top.items(), key=lambda item: -item[1])) for top in tops)],
            "text_offset": offsets,
        }


class ChatChoices:
    """Making one renders, tokenizes and compiles, which can be slow."""

    def __init__(self, body: ChatBody, prompter: "Prompter", model: str, key: str) -> None:
        self._body, self._prompter = body, prompter
        self.envelope = envelope("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model)
        self.requests = prompter.chat_requests(body, key)
        self.collectors = [Collector.for_chat(request, body, prompter.template.syntax) for request in self.requests]

    def chunks(self, index: int, output: Output) -> list[Json]:
        collector = self.collectors[index]
        text, calls = collector.add(output)
        blank = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        chunks = [blank | {"delta": {"role": "assistant", "content": ""}}] if collector.outputs == 1 else []
        if text or output.scores:
            chunks.append(blank | {"delta": {"content": text}, "logprobs": self._logprobs(output.scores)})
        chunks += [blank | {"delta": {"tool_calls": [call]}} for call in calls]
        return [*chunks, blank | {"finish_reason": collector.completion.finish_reason}] if output.finish else chunks

    def whole(self, index: int) -> Json:
        result = self.collectors[index].completion
        message: Json = {"role": "assistant", "content": result.text, "refusal": None}
        if result.tool_calls:
            message |= {"content": result.text or None, "tool_calls": result.tool_calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(result.logprobs),
            "finish_reason": result.finish_reason,
        }

    def _logprobs(self, scores: list["Score"]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            raw = self._prompter.token_bytes(token)
            return {"token": _token_text(raw), "logprob": logprob, "bytes": list(raw)}

        content = [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*each) for each in score.top]}
            for score in scores
        ]
        return {"content": content, "refusal": None} if self._body.logprobs else None
