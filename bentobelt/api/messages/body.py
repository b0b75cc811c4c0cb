"""A request, and the conversation that it stands for."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from bentobelt.api.body import Body
from bentobelt.api.messages.content import TextBlock, Turn
from bentobelt.conversation.messages import Conversation, Effort, Ending, Message, Thinking, Tool, ToolChoice
from bentobelt.errors import InvalidRequest
from bentobelt.generation.options import MAX_STOPS, Name, Options, SamplingOptions, Stop
from bentobelt.generation.turn_fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    TemplateVariables,
    ToolName,
    VendorsOwn,
    as_turns,
    by_type,
    check_tools,
    schema_format,
    text_of,
)
from bentobelt.generation.validation import Fields, Hint

# Only Anthropic can run these. Those that a client runs, such as `bash`, have schemas that only its models know.
VENDOR_TOOLS = r"(web_search|web_fetch|code_execution|tool_search_tool|mcp_toolset|advisor)\w*"
# Claude Code starts with one that differs each time, and would keep all that follows from the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class NoThreads(InvalidRequest):
    """On this code, the `anthropic` client's tool runner goes on without a thread."""

    code = "thread_unsupported_request"


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False
    allowed_callers: Hint = None
    cache_control: Hint = None
    defer_loading: Hint = None  # all are shown at once
    eager_input_streaming: Hint = None

    def neutral(self) -> Tool:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        return Tool(self.name, "\n".join([self.description, *examples]), self.input_schema, self.strict)


AnyTool = Annotated[ClientTool | VendorsOwn, by_type({None: ClientTool, "custom": ClientTool}, vendors=VENDOR_TOOLS)]


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: Name = ""
    disable_parallel_tool_use: bool = False

    def neutral(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", frozenset([self.name]), parallel=False)
        mode: Any = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class ThinkingConfig(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: StrictInt | None = Field(None, ge=0)
    display: Hint = None  # it comes whole


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Metadata(Fields):
    user_id: Name = ""


class CountBody(Body):
    """All that decides the prompt."""

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | Annotated[list[TextBlock], Field(fail_fast=True)] = ""
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Choice = Choice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of output_config.format
    chat_template_kwargs: TemplateVariables = {}
    metadata: Metadata = Metadata()
    cache_control: Hint = None
    context_management: Hint = None  # a prompt that is too long is refused either way
    diagnostics: Hint = None
    speed: Hint = None
    thread: dict[str, Any] | None = None

    def conversation(self) -> Conversation:
        if self.thread is not None:
            raise NoThreads("thread: this server keeps no conversations, so send all messages without it", "thread")
        system = BILLING_LINE.sub("", text_of(self.system))
        messages = [Message("system", system)] if system else []
        turns = as_turns(messages + [message for turn in self.messages for message in turn.neutral()])
        is_prefilled = turns[-1].role == "assistant" and not turns[-1].calls
        return Conversation(
            messages=turns,
            tools=tuple(tool.neutral() for tool in self._client_tools()),
            tool_choice=self.tool_choice.neutral(),
            thinking=self._thinking(),
            ending=Ending.CONTINUED if is_prefilled else Ending.NEW_TURN,
            variables=self.chat_template_kwargs,
        )

    def _client_tools(self) -> list[ClientTool]:
        return [tool for tool in self.tools if isinstance(tool, ClientTool)]

    def _thinking(self) -> Thinking:
        effort = self.output_config.effort
        if self.thinking is None:
            return Thinking(effort=effort)
        return Thinking(self.thinking.type != "disabled", effort, self.thinking.budget_tokens)

    @model_validator(mode="after")
    def _tools_agree(self) -> Self:
        check_tools([tool.name for tool in self._client_tools()], self.tool_choice.neutral())
        return self


class MessagesBody(CountBody, SamplingOptions):
    max_tokens: StrictInt = Field(ge=0)
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    inference_geo: Hint = None
    service_tier: Hint = None

    def options(self) -> Options:
        output_format = self.output_config.format or self.output_format
        return self.with_others(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            response_format=schema_format(output_format.schema_ if output_format else None),
            user=self.metadata.user_id,
        )
