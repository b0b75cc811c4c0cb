"""Sample conversations, in words that no template has of its own, and what a template makes of them."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from bentobelt.conversation.markers import Markers
from bentobelt.conversation.messages import Call, Json, Message, Tool
from bentobelt.conversation.spelling import Spelling, listing

Render = Callable[..., str]  # from messages, `tools` and the template's variables to a prompt

QUESTION = "zqquestion"
ANSWER = "zqanswer"
THOUGHT = "zqthought"
RESULT = "zqresult"
PURPOSE = "zqpurpose"
NAMES = ("zqfirst", "zqsecond", "zqthird")
IDS = ("zqidfirst", "zqidsecnd", "zqidthird")  # of nine letters, as Mistral's templates demand
FIRST_KEY = "zqkeya"
SECOND_KEY = "zqkeyb"
VALUE = "zqvalue"
ARGUMENTS = {FIRST_KEY: VALUE}
SCHEMA = {"type": "object", "properties": {FIRST_KEY: {"type": "string", "description": "x"}}, "required": [FIRST_KEY]}
TOOLS = tuple(Tool(name, PURPOSE, SCHEMA) for name in NAMES)


def switches(is_on: bool) -> Json:
    """The variables by which templates turn reasoning on or off."""
    return {"enable_thinking": is_on, "thinking": is_on}


def calling(arguments: Json, count: int = 1, text: str = "", reasoning: str = "") -> Message:
    calls = tuple(Call(IDS[index], NAMES[index], arguments) for index in range(count))
    return Message("assistant", text, reasoning, calls)


def shared_start(*texts: str) -> str:
    """It never ends inside a tag or a word."""
    shared = os.path.commonprefix(texts)
    shared = re.sub(r"<[^<>\s]*\Z|\[/?[A-Z_]*\Z", "", shared)
    if any(re.match(r"\w", text[len(shared) :]) for text in texts):
        return re.sub(r"\w+\Z", "", shared)
    return shared


@dataclass(frozen=True)
class Sampler:
    """Has a template write samples. `ends` are the marks of the tokens that end a turn."""

    render: Render
    markers: Markers
    ends: Collection[str]
    tools: tuple[Tool, ...] = ()
    spelling: Spelling = field(default_factory=Spelling)

    def whole(self, *replies: Message, **variables: Any) -> str:
        """A question and these replies, with marks. Empty if the template refuses them."""
        messages = [self.spelling.message(each) for each in (Message("user", QUESTION), *replies)]
        variables = switches(True) | {"add_generation_prompt": not replies} | variables
        try:
            return self.markers.mark(self.render(messages, tools=listing(self.tools), **variables))
        except Exception:
            return ""

    def after_question(self, *replies: Message, **variables: Any) -> str:
        return self.whole(*replies, **variables).rpartition(QUESTION)[2]

    def until_end(self, text: str) -> str:
        """As much as a model would write of it."""
        for index, char in enumerate(text):
            if char in self.ends:
                return text[:index]
        return text
