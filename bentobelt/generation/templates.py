"""From a conversation to a prompt, by the model's chat template."""

import json
from contextlib import suppress
from typing import Any

from bentobelt.decoding.tools import GENERIC, WrittenCall, discover
from bentobelt.errors import InvalidRequest, brief
from bentobelt.generation.options import ChatOptions, Message, ToolCall
from bentobelt.models.tokenizer import PreparedTokenizer

Json = dict[str, Any]

GENERIC_PROMPT = """You can call these tools:
{tools}

To call one, write:
{example}
Its result will come back in <tool_response></tool_response> tags."""


class ChatTemplate:
    """Uses the template's own way with tools if it has one that writes arguments as JSON, and else a generic one."""

    def __init__(self, tokenizer: PreparedTokenizer) -> None:
        config = tokenizer.config
        self._apply = tokenizer.render_chat
        self._exists = bool(config.templates)
        self._reserved = {"messages", "conversations", *config.template_arguments, *config.special_tokens}
        self._own_syntax = discover(self._apply) if self._exists else None
        self.syntax = self._own_syntax or GENERIC

    def render(self, options: ChatOptions) -> str:
        if not self._exists:
            raise InvalidRequest("this model has no chat template: use /v1/completions", "messages")
        reserved = self._reserved & options.chat_template_kwargs.keys()
        if reserved:
            raise InvalidRequest(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        messages = [_plain(message) for message in options.messages]
        shown = options.tools if options.tool_choice != "none" else []
        tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in shown]
        variables: Json = {**options.chat_template_kwargs, "add_generation_prompt": True}
        try:
            if self._own_syntax:
                return self._apply(messages, tools=tools or None, **variables)
            return self._generic([_without_tools(message) for message in messages], tools, variables)
        except Exception as error:
            raise InvalidRequest(
                f"the model's chat template refuses these messages: {brief(error)}", "messages"
            ) from None

    def _generic(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """The tools are described in a system message, or else at the start of the first message."""
        if not tools:
            return self._apply(messages, **variables)
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.syntax.write([WrittenCall("NAME", {"PARAMETER": "VALUE"})])
        instructions = GENERIC_PROMPT.format(tools=listing, example=example)
        first, *rest = messages
        if first["role"] != "system":
            with suppress(Exception):  # the template has no system role
                prompt = self._apply([{"role": "system", "content": instructions}, *messages], **variables)
                if instructions in prompt:
                    return prompt
        first = first | {"content": f"{instructions}\n\n{first['content']}"}
        return self._apply([first, *rest], **variables)


def _plain(message: Message) -> Json:
    """As templates expect it: content as one text, and arguments as an object."""
    content = message.content or ""
    plain = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
    return plain


def _plain_call(call: ToolCall) -> Json:
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        raise InvalidRequest(f"the arguments of tool call {call.id!r} are not JSON", "messages") from None
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _without_tools(message: Json) -> Json:
    """For a template that knows no tools: calls and their results as text."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = [WrittenCall(**call["function"]) for call in message["tool_calls"]]
    return {"role": "assistant", "content": message["content"] + GENERIC.write(calls)}
