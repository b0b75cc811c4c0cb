"""Images in messages, on their way through a chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bentobelt.conversation.messages import IMAGE_MARK, Conversation, Json, Message
from bentobelt.errors import InvalidRequest

LEFT_OUT = "[The tool returned an image, which is left out: this model reads only text.]"


class Placeholder(NamedTuple):
    """What a template writes for an image."""

    token: str
    before: str = ""
    after: str = ""


def marks_in(messages: Sequence[Message]) -> list[str]:
    return [mark for message in messages for mark in IMAGE_MARK.findall(message.text)]


def spelled(message: Json, placeholder: Placeholder, as_parts: bool) -> Json:
    """A message as a template reads it, with its marks as parts of the type "image", or else as its own text.

    Few templates look for parts in a tool's result.
    """
    content = message["content"]
    text = content if isinstance(content, str) else content[-1]["text"]
    if not IMAGE_MARK.search(text):
        return message
    if as_parts and message["role"] == "user":
        pieces = filter(None, re.split(f"({IMAGE_MARK.pattern})", text))
        parts = [{"type": "image"} if IMAGE_MARK.fullmatch(each) else {"type": "text", "text": each} for each in pieces]
        return message | {"content": parts}
    text = IMAGE_MARK.sub(lambda _: placeholder.before + placeholder.token + placeholder.after, text)
    return message | {"content": text if isinstance(content, str) else [{"type": "text", "text": text}]}


def without_images(conversation: Conversation, why: str) -> Conversation:
    """An agent cannot take a tool's result back, so refusing an image there would end its conversation."""
    if any(message.images and message.role != "tool" for message in conversation.messages):
        raise InvalidRequest(f"messages have an image, but this model reads only text{why}", "messages")
    messages = [
        replace(each, text=IMAGE_MARK.sub(f"\n{LEFT_OUT}\n", each.text).strip("\n"), images=()) if each.images else each
        for each in conversation.messages
    ]
    return replace(conversation, messages=tuple(messages))
