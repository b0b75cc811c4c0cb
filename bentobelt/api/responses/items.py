"""The items of a request's input."""

from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field

from bentobelt.api.responses.tools import CUSTOM_KEY, AnyTool, full_name
from bentobelt.conversation.messages import Call, Image, Message
from bentobelt.generation.chat_options import RefusalPart
from bentobelt.generation.options import Name
from bentobelt.generation.turn_fields import (
    MAX_TOOLS,
    ONLY_IMAGES,
    Attachment,
    Detail,
    ImagePart,
    VendorsOwn,
    by_type,
    call,
    message_of,
    text_of,
)
from bentobelt.generation.validation import Fields, Hint

VENDOR_ITEMS = r"(web_search|file_search|code_interpreter|image_generation|mcp|tool_search)_\w+"


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str
    annotations: Hint = None
    logprobs: Hint = None
    parsed: Hint = None  # the `openai` client adds this to a reply, which is then sent back as it is
    prompt_cache_breakpoint: Hint = None


class InputImage(ImagePart):
    type: Literal["input_image"]
    image_url: str = ""
    file_id: Hint = None
    detail: Detail = "auto"
    prompt_cache_breakpoint: Hint = None

    def image(self) -> Image:
        return Image(self.image_url, self.detail == "low")


Parts = Annotated[list[Annotated[TextPart | RefusalPart, Field(discriminator="type")]], Field(fail_fast=True)]
MESSAGE_PARTS: dict[str | None, type[BaseModel]] = {
    **dict.fromkeys(get_args(TextPart.model_fields["type"].annotation), TextPart),
    "input_image": InputImage,
    "refusal": RefusalPart,
}
OTHER_PARTS = ("input_file", "input_audio", "input_video")
MessagePart = Annotated[
    TextPart | RefusalPart | InputImage, by_type(MESSAGE_PARTS, advice=dict.fromkeys(OTHER_PARTS, ONLY_IMAGES))
]
OutputPart = Annotated[
    TextPart | RefusalPart | InputImage | Attachment, by_type(MESSAGE_PARTS | dict.fromkeys(OTHER_PARTS, Attachment))
]


class Item(Fields):
    id: Hint = None
    status: Name | None = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[MessagePart], Field(fail_fast=True)]
    phase: Hint = None

    def neutral(self) -> Message:
        return message_of("system" if self.role == "developer" else self.role, self.content)


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Parts = []
    summary: Parts = []
    encrypted_content: Hint = None

    def neutral(self) -> Message:
        return Message("assistant", reasoning=text_of(self.content or self.summary))


class CallItem(Item):
    call_id: Name
    name: Name
    namespace: Name = ""
    caller: Hint = None
    async_: Hint = Field(None, alias="async")


class FunctionCall(CallItem):
    type: Literal["function_call"]
    arguments: str = ""
    parsed_arguments: Hint = None  # as `parsed`

    def neutral(self) -> Message:
        return Message("assistant", calls=(call(self.call_id, full_name(self.namespace, self.name), self.arguments),))


class CustomCall(CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""

    def neutral(self) -> Message:
        name = full_name(self.namespace, self.name)
        return Message("assistant", calls=(Call(self.call_id, name, {CUSTOM_KEY: self.input}),))


class CallOutput(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Name | None = None
    output: str | Annotated[list[OutputPart], Field(fail_fast=True)]
    name: Hint = None
    namespace: Hint = None
    caller: Hint = None

    def neutral(self) -> Message:
        return message_of("tool", self.output, call_id=self.call_id)


class AdditionalTools(Item):
    """They are offered with the request's own, wherever the item stands."""

    type: Literal["additional_tools"]
    role: Hint = None
    tools: list[AnyTool] = Field(max_length=MAX_TOOLS)


KINDS: dict[str | None, type[Fields]] = {
    None: MessageItem,
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "additional_tools": AdditionalTools,
    "function_call": FunctionCall,
    "custom_tool_call": CustomCall,
    "function_call_output": CallOutput,
    "custom_tool_call_output": CallOutput,
}
AnyItem = Annotated[
    MessageItem | ReasoningItem | FunctionCall | CustomCall | CallOutput | AdditionalTools | VendorsOwn,
    by_type(KINDS, vendors=VENDOR_ITEMS, advice={"item_reference": "send each item whole, as with store=false"}),
]
