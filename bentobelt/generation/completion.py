"""Collecting a request's outputs. A whole reply is a stream, collected."""

import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bentobelt.decoding.tools import CallPiece, CallReader, CallSyntax
from bentobelt.engine.messages import Output, Request
from bentobelt.generation.options import ChatOptions

if TYPE_CHECKING:
    from bentobelt.decoding.sampling import Logprob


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


class Collector:
    def __init__(self, request: Request, reader: CallReader | None = None, keep_scores: bool = True) -> None:
        self.completion = Completion(prompt_tokens=len(request.prompt))
        self.outputs = 0
        self._reader = reader
        self._keep_scores = keep_scores

    @classmethod
    def for_chat(
        cls, request: Request, options: ChatOptions, syntax: CallSyntax, keep_scores: bool = True
    ) -> "Collector":
        reader = CallReader(syntax, after_prose=options.json_schema is None) if options.callable_tools else None
        return cls(request, reader, keep_scores)

    def add(self, output: Output) -> tuple[str, list[dict[str, Any]]]:
        """Returns what is new: text, and parts of tool calls in the shape in which OpenAI streams them."""
        whole, text, parts = self.completion, output.text, []
        if self._reader:
            pieces = self._reader.add(text, last=bool(output.finish))
            text = "".join(piece for piece in pieces if isinstance(piece, str))
            parts = [self._add_call(piece) for piece in pieces if isinstance(piece, CallPiece)]
        self.outputs += 1
        whole.text += text
        whole.tokens += output.tokens
        if self._keep_scores:
            whole.logprobs += output.logprobs
            whole.prompt_logprobs += output.prompt_logprobs
        whole.cached_tokens = output.cached_tokens
        called = whole.tool_calls and self._reader and not self._reader.in_arguments  # a stop string can cut them
        whole.finish_reason = "tool_calls" if output.finish == "stop" and called else output.finish
        whole.error = output.error
        return text, parts

    def _add_call(self, piece: CallPiece) -> dict[str, Any]:
        calls = self.completion.tool_calls
        if piece.name is None:
            calls[piece.index]["function"]["arguments"] += piece.arguments
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        head = {"id": f"c{secrets.token_hex(4)}", "type": "function"}  # Mistral's templates take nine letters or digits
        calls.append(head | {"function": {"name": piece.name, "arguments": ""}})
        return {"index": piece.index, **head, "function": {"name": piece.name, "arguments": ""}}
