"""What the requests of all dialects of chat have in common."""

import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import from_json

from bentobelt.conversation.messages import Call, Image, Json, Message, Role, ToolChoice
from bentobelt.errors import InvalidRequest
from bentobelt.generation.options import Name
from bentobelt.generation.validation import Fields, Hint

MAX_MESSAGES = 4096
MAX_TOOLS = 512
Detail = Literal["auto", "low", "high", "original"]
ONLY_IMAGES = "video, sound and files are not read, only text and images"
NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
TemplateVariables = Annotated[dict[Name, bool | int | Name], Field(max_length=16)]


class HasText(Protocol):
    @property
    def text(self) -> str: ...


class OpenAIHints(Fields):
    store: bool = False
    metadata: dict[Name, Any] | None = None
    prompt_cache_key: Hint = None
    prompt_cache_options: Hint = None
    prompt_cache_retention: Hint = None
    safety_identifier: Hint = None
    cache_control: Hint = None


class VendorsOwn(BaseModel):
    """A tool that only a vendor can run, or a trace of its use. It is left out of the prompt."""

    model_config = ConfigDict(extra="allow", frozen=True)

    type: Name


class Attachment(BaseModel):
    """A file or a sound in a tool's result. An agent cannot take it back, so a refusal would end its conversation."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    type: Name

    @property
    def text(self) -> str:
        return "[The tool returned a file, which is left out: this model cannot read it.]"


class ImagePart(Fields, ABC):
    @abstractmethod
    def image(self) -> Image: ...


def by_type(
    kinds: Mapping[str | None, type[BaseModel]], vendors: str | None = None, advice: Mapping[str, str] | None = None
) -> WrapValidator:
    """For a union whose member an object's `type` tells. None stands for no type, and `vendors` is a pattern."""

    def validate(data: Any, _: ValidatorFunctionWrapHandler) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        if not isinstance(kind, str | None):
            raise ValueError("type must be a string")
        if kind in kinds:
            return kinds[kind].model_validate(data)
        if vendors and re.fullmatch(vendors, kind or ""):
            return VendorsOwn.model_validate(data)
        instead = (advice or {}).get(kind or "") or f"use one of {', '.join(filter(None, kinds))}"
        raise ValueError(f"the type {kind!r} is not supported: {instead}")

    return WrapValidator(validate)


def text_of(content: str | Sequence[HasText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def message_of(role: Role, content: str | Sequence[HasText | ImagePart], **fields: Any) -> Message:
    """Lines part its texts from each other, and nothing parts them from its images."""
    if isinstance(content, str):
        return Message(role, content, **fields)
    texts = []
    images: list[Image] = []
    for is_image, run in itertools.groupby(content, lambda part: isinstance(part, ImagePart)):
        parts: list[Any] = list(run)
        new = [part.image() for part in parts] if is_image else []
        texts += [image.mark for image in new] if is_image else [text_of(parts)]
        images += new
    if images and role not in ("user", "tool"):
        raise InvalidRequest(
            f"only a user's message or a tool's result can have an image, not the {role}'s", "messages"
        )
    return Message(role, "".join(texts), images=tuple(images), **fields)


def call(call_id: str, name: str, arguments: str | Json) -> Call:
    """Templates need an object. Arguments that are none, as when a call was cut short, are kept as a text in one."""
    if isinstance(arguments, dict):
        return Call(call_id, name, arguments)
    with suppress(ValueError):
        parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
        if isinstance(parsed, dict):
            return Call(call_id, name, parsed)
    return Call(call_id, name, {"arguments": arguments})


def as_much_as_parses(arguments: str) -> Json:
    """Of a call that may have been cut short."""
    with suppress(ValueError):
        parsed: Json = from_json(arguments, allow_partial="trailing-strings")
        json.dumps(parsed, allow_nan=False)  # 1e999 is JSON, but no float
        return parsed
    return {}


def as_turns(pieces: Iterable[Message]) -> tuple[Message, ...]:
    """For a dialect in which the assistant's reasoning, text and calls each stand alone."""
    turns: list[Message] = []
    for is_assistants, run in itertools.groupby(pieces, lambda piece: piece.role == "assistant"):
        messages = list(run)
        turns += [_joined(messages)] if is_assistants else messages
    return tuple(turns)


def _joined(run: list[Message]) -> Message:
    return Message(
        "assistant",
        text="\n\n".join(piece.text for piece in run if piece.text),
        reasoning="\n\n".join(piece.reasoning for piece in run if piece.reasoning),
        calls=tuple(each for piece in run for each in piece.calls),
    )


def schema_format(schema: Json | None) -> Json | None:
    """As a `response_format`."""
    return None if schema is None else {"type": "json_schema", "json_schema": {"schema": schema}}


def check_tools(names: Sequence[str], choice: ToolChoice) -> None:
    """For a validator."""
    if len(names) > MAX_TOOLS:
        raise ValueError(f"tools are over the limit of {MAX_TOOLS}")
    if len(set(names)) < len(names):
        raise ValueError("two tools have the same name")
    chosen = set(names) if choice.only is None else choice.only
    if not chosen <= set(names) or (choice.mode == "required" and not chosen):
        raise ValueError("tool_choice asks for a tool that is not in tools, or that only its vendor can run")
