"""The body of each route's request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, model_validator

from bentobelt.generation.options import MAX_SEQUENCES, ChatOptions, Message, Name, TextOptions, Tool
from bentobelt.generation.validation import Fields

MAX_TEXTS = 2048  # to embed or rerank in one request
MAX_CHARACTERS = 2**17  # in each
Text = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]
Texts = Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]


class Body(Fields):
    model: Name | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(Body):
    stream: bool = False
    stream_options: StreamOptions | None = None

    @model_validator(mode="after")
    def _options_need_a_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self


class CompletionBody(TextOptions, Generation):
    prompt: str | Tokens | Prompts
    best_of: StrictInt | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one_prompt = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one_prompt else list(self.prompt)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompts) * self.n > MAX_SEQUENCES:
            raise ValueError(f"prompts times n is over the limit of {MAX_SEQUENCES}")
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        return self


class ChatBody(ChatOptions, Generation):
    store: Literal[False] = False
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = Field(None, min_length=1, max_length=4096, fail_fast=True)
    tools: list[Tool] = Field([], max_length=128)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = self.model_fields_set - {"model"}
        is_prompt = "prompt" in given and given <= {"prompt", "add_special_tokens"}
        is_chat = "messages" in given and given <= {"messages", "tools"}
        if not (is_prompt or is_chat):
            raise ValueError("give either prompt (with add_special_tokens) or messages (with tools)")
        return self


class DetokenizeBody(Body):
    tokens: Tokens


class EmbeddingBody(Body):
    input: Text | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = Field(None, ge=1)
    prompt_name: Name | None = None
    user: Name = ""

    @model_validator(mode="before")
    @classmethod
    def _no_token_ids(cls, data: Any) -> Any:
        given = data.get("input") if isinstance(data, dict) else None
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("input must be text, not token ids (in LangChain, set check_embedding_ctx_length=False)")
        return data


class RerankBody(Body):
    query: Text
    documents: list[Annotated[str, Field(max_length=MAX_CHARACTERS)]] = Field(
        min_length=1, max_length=MAX_TEXTS, fail_fast=True
    )
    top_n: StrictInt | None = Field(None, ge=1)
    return_documents: bool = True
