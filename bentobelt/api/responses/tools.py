"""The tools of a request."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from bentobelt.conversation.messages import Json, Tool
from bentobelt.generation.options import Name
from bentobelt.generation.turn_fields import MAX_TOOLS, NO_PARAMETERS, ToolName, VendorsOwn, by_type
from bentobelt.generation.validation import Fields, Hint

# Only OpenAI can run these. Those that a client runs, such as `shell`, have schemas that only OpenAI's models know.
VENDOR_TOOLS = r"(web_search|file_search|code_interpreter|image_generation|mcp|tool_search|clock|programmatic_tool)\w*"
CUSTOM_KEY = "input"


class Declared(Fields):
    name: ToolName
    description: str = ""
    allowed_callers: Hint = None
    defer_loading: Hint = None  # all are shown at once
    async_: Hint = Field(None, alias="async")


class FunctionTool(Declared):
    type: Literal["function"]
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False
    output_schema: Hint = None

    def neutral(self, name: str) -> Tool:
        return Tool(name, self.description, self.parameters, self.strict)


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Declared):
    """It takes one text. To the model it is a function with one parameter."""

    type: Literal["custom"]
    format: CustomFormat = CustomFormat(type="text")

    def neutral(self, name: str) -> Tool:
        text: Json = {"type": "string"}
        description = self.description
        if self.format.type == "grammar":
            description += f"\nIts input follows this grammar ({self.format.syntax}):\n{self.format.definition}"
        if self.format.type == "grammar" and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition.removeprefix('^').removesuffix('$')})$"
        return Tool(name, description, {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]})


class Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(max_length=MAX_TOOLS)


AnyTool = Annotated[
    FunctionTool | CustomTool | Namespace | VendorsOwn,
    by_type({"function": FunctionTool, "custom": CustomTool, "namespace": Namespace}, vendors=VENDOR_TOOLS),
]


class ChosenTool(Fields):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name = ""


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[
        Annotated[
            ChosenTool | VendorsOwn, by_type({"function": ChosenTool, "custom": ChosenTool}, vendors=VENDOR_TOOLS)
        ]
    ] = Field(max_length=MAX_TOOLS)


class Offered(NamedTuple):
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    declared: FunctionTool | CustomTool
    namespace: str = ""


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def offered(tools: Sequence[AnyTool]) -> Iterator[Offered]:
    for entry in tools:
        if isinstance(entry, Namespace):
            for index, member in enumerate(entry.tools):
                described = member
                if index == 0 and entry.description:
                    described = member.model_copy(update={"description": f"{entry.description}\n{member.description}"})
                yield Offered(described.neutral(full_name(entry.name, member.name)), member, entry.name)
        elif not isinstance(entry, VendorsOwn):
            yield Offered(entry.neutral(entry.name), entry)
