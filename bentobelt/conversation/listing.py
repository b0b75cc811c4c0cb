"""Telling a model of its tools, where its template cannot."""

import json
from collections.abc import Sequence
from dataclasses import replace

from bentobelt.conversation.markers import Markers
from bentobelt.conversation.messages import Message, Tool
from bentobelt.conversation.spelling import function
from bentobelt.conversation.syntax import ID, INDEX, CallSyntax, JsonArguments

INSTRUCTIONS = """You have access to the following tools:
<tools>
{tools}
</tools>

When a tool can help, reply with only a call, in this format:
{example}
Once you have its result, answer in plain words."""


def with_listing(messages: list[Message], tools: Sequence[Tool], calls: CallSyntax, markers: Markers) -> list[Message]:
    """At the start of the system message. Its example has no placeholder that a small model could copy."""
    arguments = "{...}" if isinstance(calls.arguments, JsonArguments) else calls.arguments.write("...", "...")
    example = markers.spell(calls.write(tools[0].name, arguments)).replace(ID, "0").replace(INDEX, "0")
    listed = "\n".join(json.dumps(function(tool), ensure_ascii=False) for tool in tools)
    text = INSTRUCTIONS.format(tools=listed, example=example)
    first, *rest = messages
    if first.role == "system":
        return [replace(first, text=f"{text}\n\n{first.text}"), *rest]
    return [Message("system", text), *messages]


def described_in_words(tool: Tool) -> Tool:
    """For a template that walks through schemas, and fails on one that it does not expect."""
    schema = json.dumps(tool.parameters, ensure_ascii=False)
    description = f"{tool.description}\nIts parameters, as a JSON schema: {schema}".lstrip()
    return replace(tool, description=description, parameters={"type": "object", "properties": {}, "required": []})
