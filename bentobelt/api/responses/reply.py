"""A response, whole or as events."""

import itertools
import time
from typing import TYPE_CHECKING

from starlette.responses import Response

from bentobelt.api.blocks import Block, BlockWriter, Json, Kind, encoded
from bentobelt.api.responses.body import ResponsesBody
from bentobelt.api.responses.tools import CUSTOM_KEY, CustomTool, FunctionTool
from bentobelt.errors import InvalidRequest, PromptTooLong
from bentobelt.generation.completion import new_id
from bentobelt.generation.turn_fields import as_much_as_parses
from bentobelt.serving.http import replies

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}
STREAMS: dict[Kind, str] = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    id_prefixes = {"reasoning": "rs", "text": "msg", "call": "fc"}

    def __init__(self, body: ResponsesBody, prompter: "Prompter", model: str, key: str) -> None:
        try:
            super().__init__(prompter.chat_requests(body.conversation(), body.options(), key))
        except InvalidRequest as error:
            if error.param == "messages":
                error.param = "input"
            raise
        self._offered = body.offered
        self._numbers = itertools.count()
        self._head = _head(body, model)

    def whole(self) -> Response:
        return Response(encoded(self._final()), media_type="application/json")

    def encode(self, event: Json) -> bytes:
        return super().encode(event | {"sequence_number": next(self._numbers)})

    def error_event(self, error: Exception) -> bytes:
        failure = {"code": "server_error", "message": replies.describe(error).message}
        return self.encode({"type": "response.failed", "response": self._response("failed") | {"error": failure}})

    def beginning(self) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{step}", "response": response} for step in ("created", "in_progress")]

    def opening(self, block: Block) -> list[Json]:
        events = [_event("output_item.added", block, item=self._item(block))]
        if block.kind != "call":
            events.append(_inner_event("content_part.added", block, part=_part(block)))
        return events

    def growth(self, block: Block, text: str) -> list[Json]:
        if self._is_custom(block):  # its input is known only once it is out of its JSON
            return []
        return [_inner_event(f"{STREAMS[block.kind]}.delta", block, delta=text, **_logprobs(block))]

    def closing(self, block: Block) -> list[Json]:
        item = self._item(block)
        if self._is_custom(block):
            events = [
                _inner_event("custom_tool_call_input.delta", block, delta=item["input"]),
                _inner_event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        elif block.kind == "call":
            events = [_inner_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)]
        else:
            events = [
                _inner_event(f"{STREAMS[block.kind]}.done", block, text=block.text, **_logprobs(block)),
                _inner_event("content_part.done", block, part=_part(block)),
            ]
        return [*events, _event("output_item.done", block, item=item)]

    def ending(self) -> list[Json]:
        response = self._final()
        return [{"type": f"response.{response['status']}", "response": response}]

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": [self._item(block) for block in self.blocks], "usage": None}

    def _final(self) -> Json:
        response = self._response("completed")
        if self.latest.finish == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response["usage"] = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.latest.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.latest.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return response

    def _item(self, block: Block) -> Json:
        item = {"id": block.id, "status": _status(block)}
        if block.kind == "call":
            return item | self._call(block)
        content = [] if block.is_open and not block.pieces else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _call(self, block: Block) -> Json:
        _, declared, namespace = self._offered[block.name]
        call = {"call_id": block.id.replace("fc_", "call_"), "name": declared.name}
        if namespace:
            call["namespace"] = namespace
        if isinstance(declared, FunctionTool):
            return call | {"type": "function_call", "arguments": block.text}
        return call | {"type": "custom_tool_call", "input": str(as_much_as_parses(block.text).get(CUSTOM_KEY, ""))}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and isinstance(self._offered[block.name].declared, CustomTool)


def refusal_events(body: ResponsesBody, model: str, error: PromptTooLong) -> bytes:
    """As OpenAI streams it, and the only form in which Codex knows that it must shorten its history."""
    response: Json = _head(body, model) | {"status": "in_progress", "output": [], "usage": None}
    failed = response | {"status": "failed", "error": {"code": error.code, "message": str(error)}}
    steps = {"response.created": response, "response.in_progress": response, "response.failed": failed}
    return b"".join(
        replies.event(encoded({"type": step, "response": steps[step], "sequence_number": number}), step)
        for number, step in enumerate(steps)
    )


def _head(body: ResponsesBody, model: str) -> Json:
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        **body.model_dump(include=ECHOED),
        "tools": [tool.model_dump(by_alias=True, exclude_none=True) for tool in body.tools],
        "text": body.text.model_dump(by_alias=True, exclude_unset=True),
        "reasoning": {"effort": body.reasoning.effort},
        "metadata": body.metadata or {},
        "store": False,
        "error": None,
        "incomplete_details": None,
    }


def _status(block: Block) -> str:
    if block.is_open:
        return "in_progress"
    return "incomplete" if block.is_cut_short else "completed"


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _event(step: str, block: Block, **fields: object) -> Json:
    return {"type": f"response.{step}", "output_index": block.index, **fields}


def _inner_event(step: str, block: Block, **fields: object) -> Json:
    place: Json = {} if block.kind == "call" else {"content_index": 0}
    return _event(step, block, item_id=block.id, **place, **fields)
