"""From a conversation to a prompt, by the model's chat template."""

import inspect
import json
from typing import Any

from bentobelt.decoding import tools as tool_calls
from bentobelt.errors import InvalidRequest, brief
from bentobelt.generation.options import ChatOptions, Message

Json = dict[str, Any]

GENERIC_PROMPT = """You can call these tools:
{tools}

To call one, write:
{example}
Its result will come back in <tool_response></tool_response> tags."""


class ChatTemplate:
    """Uses the template's own way with tools if it has one that writes arguments as JSON, and else a generic one."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = {
            "messages",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
        }
        self._native = tool_calls.discover(lambda messages, tools: self._apply(messages, tools=tools))
        self.syntax = self._native or tool_calls.GENERIC

    def render(self, options: ChatOptions) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this model has no chat template: use /v1/completions", "messages")
        if reserved := self._reserved & options.chat_template_kwargs.keys():
            raise InvalidRequest(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        messages = [_plain(message) for message in options.messages]
        shown = options.tools if options.tool_choice != "none" else []
        tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in shown]
        extra: Json = {**options.chat_template_kwargs, "add_generation_prompt": True}
        try:
            if self._native:
                return self._apply(messages, tools=tools or None, **extra)
            return self._generic([_without_tools(message) for message in messages], tools, extra)
        except Exception as error:
            raise InvalidRequest(
                f"the model's chat template refuses these messages: {brief(error)}", "messages"
            ) from None

    def _generic(self, messages: list[Json], tools: list[Json], extra: Json) -> str:
        if not tools:
            return self._apply(messages, **extra)
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = GENERIC_PROMPT.format(tools=listing, example=self.syntax.write([("NAME", {"PARAMETER": "VALUE"})]))
        first, *rest = messages
        if first["role"] != "system":
            try:
                if text in (prompt := self._apply([{"role": "system", "content": text}, *messages], **extra)):
                    return prompt
            except Exception:  # the template has no system role
                pass
        return self._apply([first | {"content": f"{text}\n\n{first['content']}"}, *rest], **extra)

    def _apply(self, messages: list[Json], **extra: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **extra))


def _plain(message: Message) -> Json:
    """As templates expect it: content as one text, and arguments as an object."""
    content = message.content or ""
    plain = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    plain["role"] = "system" if message.role == "developer" else message.role
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in message.tool_calls:
        try:
            arguments = json.loads(call.function.arguments or "{}")
        except (ValueError, RecursionError):
            raise InvalidRequest(f"the arguments of tool call {call.id!r} are not JSON", "messages") from None
        function = {"name": call.function.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain


def _without_tools(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return {"role": "assistant", "content": message["content"] + tool_calls.GENERIC.write(calls)} if calls else message
