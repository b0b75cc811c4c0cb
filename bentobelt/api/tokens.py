"""POST /tokenize and /detokenize."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, StrictInt, model_validator

from bentobelt.api.body import Body
from bentobelt.generation.chat_options import ConversationFields, Message
from bentobelt.generation.turn_fields import MAX_MESSAGES

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
PROMPT_FIELDS = {"prompt", "add_special_tokens"}


class TokenizeBody(ConversationFields, Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)  # type: ignore[assignment]

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = self.model_fields_set - {"model"}
        is_prompt = "prompt" in given and given <= PROMPT_FIELDS
        is_chat = "messages" in given and given.isdisjoint(PROMPT_FIELDS)
        if not (is_prompt or is_chat):
            raise ValueError("give either prompt (with add_special_tokens) or messages (with tools)")
        return self


class DetokenizeBody(Body):
    tokens: Tokens


def tokenize(body: TokenizeBody, prompter: "Prompter") -> dict[str, Any]:
    if body.prompt is None:
        tokens = prompter.chat_tokens(body.conversation())
    else:
        tokens = prompter.encode(body.prompt, body.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": prompter.context}


def detokenize(body: DetokenizeBody, prompter: "Prompter") -> dict[str, Any]:
    return {"prompt": prompter.decode(body.tokens, "tokens")}
