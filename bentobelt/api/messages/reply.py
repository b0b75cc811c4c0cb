"""A message, whole or as events."""

from typing import TYPE_CHECKING

from starlette.responses import Response

from bentobelt.api.blocks import Block, BlockWriter, Json, Kind
from bentobelt.api.messages.body import CountBody, MessagesBody
from bentobelt.errors import PromptTooLong
from bentobelt.generation.completion import new_id
from bentobelt.generation.turn_fields import as_much_as_parses
from bentobelt.serving.http import replies

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
DELTAS: dict[Kind, tuple[str, str]] = {  # each with the name of its field
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(body: CountBody, prompter: "Prompter") -> Json:
    return {"input_tokens": len(prompter.chat_tokens(body.conversation()))}


class MessageWriter(BlockWriter):
    id_prefixes = {"reasoning": "thinking", "text": "text", "call": "toolu"}

    def __init__(self, body: MessagesBody, prompter: "Prompter", model: str, key: str) -> None:
        try:
            super().__init__(prompter.chat_requests(body.conversation(), body.options(), key, limit_is_cap=True))
        except PromptTooLong as error:  # in the words on which Claude Code shortens its history
            message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
            raise PromptTooLong(message, error.param) from None
        self._head: Json = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Response:
        content = [_content(block) for block in self.blocks]
        return replies.json_response(self._head | self._stop() | {"content": content, "usage": self._usage()})

    def error_event(self, error: Exception) -> bytes:
        return replies.error_event(error, replies.ANTHROPIC_ROUTES)

    def beginning(self) -> list[Json]:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def opening(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def growth(self, block: Block, text: str) -> list[Json]:
        kind, field = DELTAS[block.kind]
        return [_delta(block, {"type": kind, field: text})]

    def closing(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, {"type": "signature_delta", "signature": SIGNATURE}), stop]
        return [stop]

    def ending(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def _stop(self) -> Json:
        reason = "end_turn"
        if self.latest.finish == "length":
            reason = "max_tokens"
        elif self.latest.stop is not None:
            reason = "stop_sequence"
        elif self.blocks[-1].kind == "call" and not self.blocks[-1].is_cut_short:
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": self.latest.stop}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.latest.cached_tokens,
            "cache_read_input_tokens": self.latest.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.latest.reasoning_tokens},
        }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": "" if block.is_open else SIGNATURE}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": as_much_as_parses(block.text)}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
