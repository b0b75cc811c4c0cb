"""A chat request in OpenAI's and vLLM's spelling, and the conversation that it stands for."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, ValidationInfo, field_validator, model_validator

from bentobelt.conversation import messages as neutral
from bentobelt.conversation.messages import Conversation, Effort, Ending, Image, Thinking, ToolChoice
from bentobelt.generation.options import Alternatives, Name, Options
from bentobelt.generation.turn_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    NO_PARAMETERS,
    ONLY_IMAGES,
    Attachment,
    Detail,
    ImagePart,
    TemplateVariables,
    ToolName,
    by_type,
    call,
    check_tools,
    message_of,
    text_of,
)
from bentobelt.generation.validation import Fields, Hint


class TextPart(Fields):
    type: Literal["text"]
    text: str
    cache_control: Hint = None
    prompt_cache_breakpoint: Hint = None


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = str | Annotated[list[Annotated[TextPart | RefusalPart, Field(discriminator="type")]], Field(fail_fast=True)]


class ImageUrl(Fields):
    url: str
    detail: Detail = "auto"


class ImageUrlPart(ImagePart):
    type: Literal["image_url"]
    image_url: ImageUrl | str
    cache_control: Hint = None
    prompt_cache_breakpoint: Hint = None

    def image(self) -> Image:
        given = ImageUrl(url=self.image_url) if isinstance(self.image_url, str) else self.image_url
        return Image(given.url, given.detail == "low")


ATTACHMENTS = dict.fromkeys(("input_audio", "audio_url", "video_url", "file"), Attachment)
MessagePart = Annotated[
    TextPart | RefusalPart | ImageUrlPart | Attachment,
    by_type({"text": TextPart, "refusal": RefusalPart, "image_url": ImageUrlPart, **ATTACHMENTS}),
]


class FunctionCall(Fields):
    name: Name
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Hint = None  # the `openai` client adds this to a reply, which is then sent back as it is


class ToolCall(Fields):
    id: Name
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[MessagePart], Field(fail_fast=True)] | None = None
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    name: Name | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: Name | None = None
    annotations: list[Any] = Field([], max_length=0)
    parsed: Hint = None  # as `parsed_arguments`
    cache_control: Hint = None

    def neutral(self) -> neutral.Message:
        return message_of(
            "system" if self.role == "developer" else self.role,
            self.content or self.refusal,
            reasoning=self.reasoning or self.reasoning_content,
            calls=tuple(call(each.id, each.function.name, each.function.arguments) for each in self.tool_calls),
            call_id=self.tool_call_id if self.role == "tool" else None,
            name=self.name,
        )

    @field_validator("content")
    @classmethod
    def _is_text_or_image(cls, content: Any, info: ValidationInfo) -> Any:
        attached = [part.type for part in content if isinstance(part, Attachment)] if isinstance(content, list) else []
        if attached and info.data.get("role") != "tool":
            raise ValueError(f"the type {attached[0]!r} is not supported: {ONLY_IMAGES}")
        return content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role == "assistant":  # whose turn may have been cut short before any text
            return self
        if self.tool_calls:
            raise ValueError("only the assistant makes tool calls")
        if self.reasoning or self.reasoning_content or self.refusal:
            raise ValueError("only the assistant has reasoning or a refusal")
        if self.content is None:
            raise ValueError("a message needs content")
        return self


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function
    cache_control: Hint = None

    def neutral(self) -> neutral.Tool:
        function = self.function
        return neutral.Tool(function.name, function.description, function.parameters, function.strict)


class FunctionName(Fields):
    name: Name


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class AllowedList(Fields):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


class ConversationFields(Fields):
    """All that decides the prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: StrictInt | None = Field(None, ge=0)
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: TemplateVariables = {}

    def conversation(self) -> Conversation:
        return Conversation(
            messages=tuple(message.neutral() for message in self.messages),
            tools=tuple(tool.neutral() for tool in self.tools),
            tool_choice=self._choice(),
            thinking=Thinking(effort=self.reasoning_effort, budget=self.thinking_token_budget),
            ending=self._ending(),
            variables=self.chat_template_kwargs,
        )

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return ToolChoice("required", frozenset([choice.function.name]), parallel=False)
        if isinstance(choice, AllowedTools):
            names = frozenset(tool.function.name for tool in choice.allowed_tools.tools)
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, parallel=self.parallel_tool_calls)

    def _ending(self) -> Ending:
        if self.continue_final_message:
            return Ending.CONTINUED
        return Ending.CLOSED if self.add_generation_prompt is False else Ending.NEW_TURN

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        check_tools([tool.function.name for tool in self.tools], self._choice())
        return self


class Prediction(Fields):
    type: Literal["content"]
    content: Content


class ChatOptions(Options, ConversationFields):
    prediction: Prediction | None = None
    max_completion_tokens: StrictInt | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def token_limit(self) -> int | None:
        """By either of its names."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def predicted_text(self) -> str:
        return text_of(self.prediction.content) if self.prediction else ""

    @property
    def alternatives(self) -> int | None:
        """How many go with each token's logprob, or None for no logprobs."""
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_tokens is not None and self.max_tokens != self.token_limit:
            raise ValueError("max_tokens and max_completion_tokens differ")
        has_other_format = self.structured_outputs is not None and self.json_schema is None
        if self.tools and self.tool_choice != "none" and (self.close_json or has_other_format):
            raise ValueError(
                "tools can go with a JSON response_format, but not with close_json, a regex, a choice or a grammar"
            )
        return self
