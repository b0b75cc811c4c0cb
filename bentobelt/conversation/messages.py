"""The conversation that every dialect's request becomes."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_SECRET = secrets.token_hex(16)  # so that no caller can write a mark
IMAGE_MARK = re.compile(f"\ufffc{_SECRET}[0-9a-f]{{16}}")


@dataclass(frozen=True)
class Image:
    """Its `mark` stands for it in a message's text, and so moves with that text."""

    source: str = field(repr=False)  # a URL, which may hold its data
    is_low_detail: bool = False
    mark: str = field(default_factory=lambda: f"\ufffc{_SECRET}{secrets.token_hex(8)}", compare=False)


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    """Only the assistant's has `reasoning` and `calls`. A tool's answers the call with its `call_id`."""

    role: Role
    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    name: str | None = None
    images: tuple[Image, ...] = ()  # a user's, or a tool's


@dataclass(frozen=True)
class Tool:
    """A `strict` tool is refused if its schema cannot be enforced in full."""

    name: str
    description: str
    parameters: Json
    strict: bool = False


@dataclass(frozen=True)
class ToolChoice:
    """`only` names the tools that may be called, if not all may."""

    mode: Literal["none", "auto", "required"] = "auto"
    only: frozenset[str] | None = None
    parallel: bool = True


@dataclass(frozen=True)
class Thinking:
    """What is None is left to the template. `budget` is in tokens."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None

    @property
    def is_on(self) -> bool | None:
        if self.enabled is not None:
            return self.enabled
        if self.effort == "none" or self.budget == 0:
            return False
        if self.effort or self.budget:
            return True
        return None


class Ending(Enum):
    """How the prompt ends."""

    NEW_TURN = auto()  # with the start of the assistant's next turn
    CONTINUED = auto()  # inside the last message
    CLOSED = auto()  # after the last message


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    ending: Ending = Ending.NEW_TURN
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template

    @property
    def characters(self) -> int:
        """Roughly as many as a prompt would hold."""
        count = sum(len(tool.description) + len(str(tool.parameters)) for tool in self.shown_tools)
        for message in self.messages:
            count += len(message.text) + len(message.reasoning)
            count += sum(len(str(call.arguments)) for call in message.calls)
        return count

    @property
    def images(self) -> dict[str, Image]:
        """By their marks."""
        return {image.mark: image for message in self.messages for image in message.images}

    @property
    def shown_tools(self) -> tuple[Tool, ...]:
        return () if self.tool_choice.mode == "none" else self.tools

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        only = self.tool_choice.only
        return tuple(tool for tool in self.shown_tools if only is None or tool.name in only)
