"""The messages of a request, and their blocks."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from bentobelt.conversation.messages import Call, Image, Message
from bentobelt.generation.options import Name
from bentobelt.generation.turn_fields import Attachment, ImagePart, VendorsOwn, as_turns, by_type, message_of, text_of
from bentobelt.generation.validation import Fields, Hint

VENDOR_BLOCKS = r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result"


class Block(Fields):
    cache_control: Hint = None


class TextBlock(Block):
    type: Literal["text"]
    text: str
    citations: Hint = None
    parsed_output: Hint = None  # the `anthropic` client adds this to a reply, which is then sent back as it is


class TextSource(Fields):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class NoCitations(Fields):
    enabled: Literal[False] = False


class Document(Block):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""
    citations: NoCitations | None = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class SearchResult(Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock] = Field(fail_fast=True)
    citations: NoCitations | None = None

    @property
    def text(self) -> str:
        return "\n".join((self.title, self.source, text_of(self.content)))


class ToolReference(Block):
    type: Literal["tool_reference"]
    tool_name: Name

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class DeclaredTool(Fields):
    type: Literal["tool_reference"]
    name: Name


class ToolAddition(Block):
    type: Literal["tool_addition"]
    tool: DeclaredTool

    @property
    def text(self) -> str:
        return f"The tool {self.tool.name} can now be called."


TEXTS: dict[str | None, type[Fields]] = {
    "text": TextBlock,
    "document": Document,
    "search_result": SearchResult,
    "tool_reference": ToolReference,
    "tool_addition": ToolAddition,
}
TextLike = TextBlock | Document | SearchResult | ToolReference | ToolAddition


class ImageSource(Fields):
    type: Literal["base64", "url", "file"]
    media_type: Hint = None  # its content tells its format
    data: str = ""
    url: str = ""
    file_id: Hint = None


class ImageBlock(ImagePart):
    type: Literal["image"]
    source: ImageSource
    cache_control: Hint = None

    def image(self) -> Image:
        return Image(f"data:;base64,{self.source.data}" if self.source.type == "base64" else self.source.url)


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Hint = None


class ToolUse(Block):
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any]
    caller: Hint = None


def _attached(block: Any) -> Any:
    """A document that is not plain text, such as a PDF, is a file."""
    source = block.get("source") if isinstance(block, dict) and block.get("type") == "document" else None
    return {"type": "file"} if isinstance(source, dict) and source.get("type") != "text" else block


ResultBlock = Annotated[
    TextLike | ImageBlock | Attachment,
    by_type({**TEXTS, "image": ImageBlock, "file": Attachment}),
    BeforeValidator(_attached),
]


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: str | Annotated[list[ResultBlock], Field(fail_fast=True)] = ""
    is_error: bool = False


AnyBlock = Annotated[
    TextLike | ImageBlock | ThinkingBlock | ToolUse | ToolResult | VendorsOwn,
    by_type(
        TEXTS | {"image": ImageBlock, "thinking": ThinkingBlock, "tool_use": ToolUse, "tool_result": ToolResult},
        vendors=VENDOR_BLOCKS,
    ),
]


class Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[AnyBlock], Field(fail_fast=True)]

    def neutral(self) -> tuple[Message, ...]:
        """A user's turn may hold the results of calls, which are messages of their own."""
        if isinstance(self.content, str):
            return (Message(self.role, self.content),)
        return as_turns(self._pieces(self.content)) or (Message(self.role),)

    def _pieces(self, blocks: list[AnyBlock]) -> Iterator[Message]:
        for is_text, run in itertools.groupby(blocks, lambda block: isinstance(block, TextLike | ImageBlock)):
            if is_text:
                yield message_of(self.role, [block for block in run if isinstance(block, TextLike | ImageBlock)])
            else:
                yield from filter(None, map(_other_than_text, run))


def _other_than_text(block: AnyBlock) -> Message | None:
    match block:
        case ThinkingBlock():
            return Message("assistant", reasoning=block.thinking)
        case ToolUse():
            return Message("assistant", calls=(Call(block.id, block.name, block.input),))
        case ToolResult():
            result = message_of("tool", block.content, call_id=block.tool_use_id)
            return replace(result, text=f"Error: {result.text}") if block.is_error else result
    return None
