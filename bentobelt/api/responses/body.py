"""A request, and the conversation that it stands for."""

from functools import cached_property
from typing import Annotated, Any, Literal, NoReturn, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from bentobelt.api.body import Body
from bentobelt.api.responses import tools
from bentobelt.api.responses.items import AdditionalTools, AnyItem, MessageItem
from bentobelt.api.responses.tools import AllowedTools, AnyTool, ChosenTool, Offered, full_name
from bentobelt.conversation.messages import Conversation, Effort, Ending, Message, Thinking, ToolChoice
from bentobelt.generation.options import Name, Options, SamplingOptions, ServiceTier
from bentobelt.generation.turn_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    OpenAIHints,
    TemplateVariables,
    VendorsOwn,
    as_turns,
    check_tools,
    schema_format,
)
from bentobelt.generation.validation import Fields, Hint


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: Name = ""
    description: str = ""
    strict: bool = True  # a schema is always enforced

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("schema goes with the type 'json_schema', and with no other")
        return self


class TextConfig(Fields):
    format: Format = Format(type="text", schema=None)
    verbosity: Hint = None


class ReasoningConfig(Fields):
    effort: Effort | None = None
    summary: Hint = None  # the reasoning comes whole
    generate_summary: Hint = None
    context: Hint = None  # the template decides which past reasoning is kept


class ResponsesBody(SamplingOptions, OpenAIHints, Body):
    input: str | Annotated[list[AnyItem], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    instructions: str | None = None
    max_output_tokens: StrictInt | None = Field(None, ge=1)
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    thinking_token_budget: StrictInt | None = Field(None, ge=0)
    chat_template_kwargs: TemplateVariables = {}
    stream: bool = False
    user: Name = ""
    service_tier: ServiceTier = "auto"
    include: list[Name] = Field([], max_length=32)
    top_logprobs: Literal[0] = 0
    background: Literal[False] = False
    previous_response_id: None = None
    conversation_id: None = Field(None, alias="conversation")
    client_metadata: Hint = None
    max_tool_calls: Hint = None  # of the vendor's tools
    stream_options: Hint = None
    truncation: Hint = None  # a prompt that is too long is refused either way

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """By the names that the model knows. A tool that an item declares again is as it was declared last."""
        added = [tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools]
        return {each.tool.name: each for each in tools.offered([*self.tools, *added])}

    def conversation(self) -> Conversation:
        return Conversation(
            messages=as_turns(self._messages()),
            tools=tuple(each.tool for each in self.offered.values()),
            tool_choice=self._choice(),
            thinking=Thinking(effort=self.reasoning.effort, budget=self.thinking_token_budget),
            ending=Ending.CONTINUED if self._ends_unfinished() else Ending.NEW_TURN,
            variables=self.chat_template_kwargs,
        )

    def options(self) -> Options:
        schema = {"type": "object"} if self.text.format.type == "json_object" else self.text.format.schema_
        return self.with_others(
            max_tokens=self.max_output_tokens,
            response_format=schema_format(schema),
            user=self.user,
            service_tier=self.service_tier,
        )

    def _messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message("user", self.input)]
        return messages + [item.neutral() for item in self.input if not isinstance(item, VendorsOwn | AdditionalTools)]

    def _ends_unfinished(self) -> bool:
        last = self.input[-1] if self.input else None
        is_assistants = isinstance(last, MessageItem) and last.role == "assistant"
        return is_assistants and getattr(last, "status", None) in ("in_progress", "incomplete")

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, ChosenTool):
            return ToolChoice("required", frozenset([full_name(choice.namespace, choice.name)]), parallel=False)
        if isinstance(choice, AllowedTools):
            names = [full_name(each.namespace, each.name) for each in choice.tools if isinstance(each, ChosenTool)]
            return ToolChoice(choice.mode, frozenset(names), self.parallel_tool_calls)
        return ToolChoice(choice, parallel=self.parallel_tool_calls)

    @field_validator("previous_response_id", "conversation_id", mode="before")
    @classmethod
    def _nothing_is_kept(cls, _: Any) -> NoReturn:
        raise ValueError(
            "this server keeps no conversations: leave this out, and send the earlier items in `input`, "
            "as clients do with store=false"
        )

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if not self._messages():
            raise ValueError("input is empty")
        if "message.output_text.logprobs" in self.include:
            raise ValueError("include: logprobs are given only at /v1/chat/completions")
        own = [each.tool.name for each in tools.offered(self.tools)]
        check_tools([*own, *(self.offered.keys() - own)], self._choice())
        return self
