"""Collecting a request's outputs. A whole reply is a stream, collected."""

import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from bentobelt.decoding.call_reader import CallPiece, CallReader
from bentobelt.decoding.tools import CallSyntax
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


class Delta(NamedTuple):
    """What one output adds to a completion. The parts of calls are in the shape in which OpenAI streams them."""

    text: str
    tool_calls: list[dict[str, Any]]


class Collector:
    """Adds one request's outputs up to its `completion`."""

    def __init__(self, request: Request, reader: CallReader | None = None, keep_logprobs: bool = True) -> None:
        self.completion = Completion(prompt_tokens=len(request.prompt))
        self.output_count = 0
        self._reader = reader
        self._keep_logprobs = keep_logprobs

    @classmethod
    def for_chat(
        cls, request: Request, options: ChatOptions, syntax: CallSyntax, keep_logprobs: bool = True
    ) -> "Collector":
        reader = None
        if options.callable_tools:
            reader = CallReader(syntax, after_prose=options.json_schema is None)
        return cls(request, reader, keep_logprobs)

    def add(self, output: Output) -> Delta:
        delta = self._read(output)
        self.output_count += 1
        completion = self.completion
        completion.text += delta.text
        completion.tokens += output.tokens
        if self._keep_logprobs:
            completion.logprobs += output.logprobs
            completion.prompt_logprobs += output.prompt_logprobs
        completion.cached_tokens = output.cached_tokens
        completion.finish_reason = output.finish
        if output.finish == "stop" and self._has_whole_calls():
            completion.finish_reason = "tool_calls"
        completion.error = output.error
        return delta

    def _read(self, output: Output) -> Delta:
        if self._reader is None:
            return Delta(output.text, [])
        pieces = self._reader.add(output.text, last=output.finish is not None)
        text = "".join(piece for piece in pieces if isinstance(piece, str))
        return Delta(text, [self._add_call(piece) for piece in pieces if isinstance(piece, CallPiece)])

    def _has_whole_calls(self) -> bool:
        """A stop string can cut a call's arguments short."""
        return self._reader is not None and bool(self.completion.tool_calls) and not self._reader.in_arguments

    def _add_call(self, piece: CallPiece) -> dict[str, Any]:
        calls = self.completion.tool_calls
        if piece.name is None:
            calls[piece.index]["function"]["arguments"] += piece.arguments
            return {"index": piece.index, "function": {"arguments": piece.arguments}}
        head = {"id": f"c{secrets.token_hex(4)}", "type": "function"}  # Mistral's templates take nine letters or digits
        calls.append(head | {"function": {"name": piece.name, "arguments": ""}})
        return {"index": piece.index, **head, "function": {"name": piece.name, "arguments": ""}}
