"""Messages and tools as the plain data that a chat template reads."""

import json
from dataclasses import dataclass

from bentobelt.conversation.messages import Call, Json, Message, Tool

PARTS = "content"  # reasoning as a part of the content, which is then a list
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan", PARTS)


@dataclass(frozen=True)
class Spelling:
    """What templates differ in."""

    reasoning_field: str = REASONING_FIELDS[0]
    needs_reasoning: bool = False  # even if it is empty
    arguments_as_text: bool = False
    content_as_parts: bool = False  # as some for images want it

    def message(self, message: Message) -> Json:
        plain: Json = {"role": message.role, "content": message.text}
        if self.content_as_parts:
            plain["content"] = [{"type": "text", "text": message.text}]
        if message.name is not None:
            plain["name"] = message.name
        if message.call_id is not None:
            plain["tool_call_id"] = message.call_id
        if message.calls:
            plain["tool_calls"] = [self._call(call) for call in message.calls]
        if message.reasoning or (self.needs_reasoning and message.role == "assistant"):
            plain[self.reasoning_field] = self._reasoning(message)
        return plain

    def _reasoning(self, message: Message) -> str | list[Json]:
        if self.reasoning_field != PARTS:
            return message.reasoning
        return [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.text}]

    def _call(self, call: Call) -> Json:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def function(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def listing(tools: tuple[Tool, ...]) -> list[Json] | None:
    return [{"type": "function", "function": function(tool)} for tool in tools] or None
