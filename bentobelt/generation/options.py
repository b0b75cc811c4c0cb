"""What a caller may ask of a language model, in OpenAI's and vLLM's spelling. Anything else is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator
from pydantic_core import from_json

from bentobelt.generation.validation import Fields

MAX_SEQUENCES = 1024  # prompts times n, in one request
Name = Annotated[str, Field(max_length=512)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Alternatives = Annotated[StrictInt, Field(ge=0, le=20)]


class NamedSchema(Fields):
    name: Name = ""
    description: str = ""
    strict: bool = True  # a schema is always enforced
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        if self.type == "json_object":
            return {"type": "object"}
        return self.json_schema.schema_ if self.json_schema else None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type 'json_schema', and with no other")
        return self


class StructuredOutputs(Fields):
    json_: dict[str, Any] | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.json_object else self.json_

    @field_validator("json_", mode="before")
    @classmethod
    def _may_be_text(cls, value: Any) -> Any:
        return from_json(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class Options(Fields):
    """Where the default is None, the model's generation_config.json decides."""

    max_tokens: StrictInt | None = Field(None, ge=0)
    min_tokens: StrictInt = Field(0, ge=0)
    n: StrictInt = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: StrictInt | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: StrictInt | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    close_json: bool = False
    cache_salt: Name = ""
    user: Name = ""
    service_tier: Literal["auto", "default", "flex"] = "auto"

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """The schema that the output is held to, however it was asked for."""
        if self.response_format and self.response_format.type != "text":
            return self.response_format.output_schema
        if self.structured_outputs:
            return self.structured_outputs.output_schema
        return None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("give response_format or structured_outputs, not both")
        if self.close_json and (self.json_schema is None or self.stop):
            raise ValueError("close_json needs a JSON response_format, and no stop strings")
        return self


class TextOptions(Options):
    logprobs: Alternatives | None = None
    echo: bool = False


class TextPart(Fields):
    type: Literal["text"]
    text: str


class FunctionCall(Fields):
    name: Name
    arguments: str
    parsed_arguments: Any = None  # the `openai` client adds this to a reply, which is then sent back as it is


class ToolCall(Fields):
    id: Name
    type: Literal["function"] = "function"
    function: FunctionCall
    index: int = 0


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: Name | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: Name | None = None
    annotations: list[Any] = Field([], max_length=0)
    parsed: Any = None  # as `parsed_arguments`

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant makes tool calls")
        return self


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = True  # arguments are always held to the schema


class Tool(Fields):
    type: Literal["function"]
    function: Function


class FunctionName(Fields):
    name: Name


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class ChatOptions(Options):
    messages: list[Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    max_completion_tokens: StrictInt | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Name, bool | int | Name] = Field({}, max_length=16)

    @property
    def callable_tools(self) -> list[Function]:
        if self.tool_choice == "none":
            return []
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions

    @property
    def token_limit(self) -> int | None:
        """By either of its names."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_tokens is not None and self.max_tokens != self.token_limit:
            raise ValueError("max_tokens and max_completion_tokens differ")
        self._check_tools()
        return self

    def _check_tools(self) -> None:
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ValueError("two tools have the same name")
        if self.tool_choice not in ("none", "auto") and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        has_other_format = self.structured_outputs is not None and self.json_schema is None
        if self.callable_tools and (self.close_json or has_other_format):
            raise ValueError(
                "tools can go with a JSON response_format, but not with close_json, a regex, a choice or a grammar"
            )
