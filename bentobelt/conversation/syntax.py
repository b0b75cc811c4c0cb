"""How a model writes its turn: reasoning, then text, then calls. Every text here has marks for its markers."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from bentobelt.conversation.markers import MARK, Markers, starts_with_mark
from bentobelt.conversation.messages import Tool
from bentobelt.conversation.notation import Notation

# Holes in the text around a call.
NAME = "\x01"  # of the tool
ID = "\x02"  # of the call, which the model makes up
INDEX = "\x03"  # of the call
KEY = "\x04"  # of a parameter
HOLES = {NAME: "NAME", ID: "ID", INDEX: "INDEX", KEY: "KEY"}
PATTERNS = {ID: "[A-Za-z0-9_.-]{1,64}", INDEX: "[0-9]{1,4}"}
FREE_KEY = "[A-Za-z0-9_.$-]{1,64}"  # one that no schema names

TAG = re.compile(rf"{MARK}|<[^<>\s{''.join(HOLES)}]+>|\[/?[A-Z][A-Z_ ]+\]")


class Frame(NamedTuple):
    """What stands around something."""

    opening: str = ""
    closing: str = ""


@dataclass(frozen=True)
class JsonArguments:
    """One JSON object. Unless its white space is `flexible`, it has a space after a comma or colon, and no other."""

    flexible: bool = False

    def write(self, key: str, text: str) -> str:
        return json.dumps({key: text})


@dataclass(frozen=True)
class Parameters:
    """One parameter after another, each as: `opening` KEY frame.opening VALUE frame.closing.

    The frame depends on the value's JSON type. A string is raw unless `quoted`, and all else is in the `notation`.
    """

    opening: str
    separator: str
    frames: Mapping[str, Frame]
    notation: Notation
    quoted: bool = False
    wrapping: Frame | None = None  # such as CDATA, which some put around a raw string that holds markup

    def frame(self, kind: str, key: str) -> Frame:
        opening, closing = self.frames["number" if kind == "integer" else kind]
        return Frame(opening.replace(KEY, key), closing.replace(KEY, key))

    @property
    def is_typed(self) -> bool:
        """Whether a string can be told from another value without the schema."""
        return self.quoted or self.frames["string"].opening != self.frames["number"].opening

    def write(self, key: str, text: str) -> str:
        opening, closing = self.frame("string", key)
        value = self.notation.write(text) if self.quoted else text
        return self.opening + key + opening + value + closing


@dataclass(frozen=True)
class CallSyntax:
    """Calls are written: opening ARGUMENTS (between ARGUMENTS)* closing. The first of the `openings` is the template's.

    `between` is None if a turn holds one call, and `after_text` is empty if no text can come before the calls.
    """

    openings: tuple[str, ...]
    after_text: tuple[str, ...]
    arguments: JsonArguments | Parameters
    between: str | None
    closing: str
    is_generic: bool = False  # ours, which the model was not trained on

    @property
    def forms(self) -> tuple[str, ...]:
        """Its texts within the turn."""
        forms = (*self.openings, self.closing)
        if isinstance(self.arguments, Parameters):
            return (*forms, self.arguments.opening, *self.arguments.frames["string"])
        return forms

    def write(self, name: str, arguments: str) -> str:
        return (self.openings[0].lstrip() + arguments + self.closing).replace(NAME, name)


@dataclass(frozen=True)
class Syntax:
    """`header` is how a prompt ends before the turn. `text` frames the answer's text, in the few that have that."""

    header: str
    reasoning: Frame | None
    text: Frame
    calls: CallSyntax

    def describe(self, markers: Markers) -> str:
        """One call, and what surrounds it, for the log."""
        reasoning = "no reasoning"
        if self.reasoning:
            reasoning = f"reasoning as {markers.spell('...'.join(self.reasoning))!r}"
        call = self.calls.write(NAME, self.calls.arguments.write("KEY", "VALUE"))
        return f"{reasoning}, calls as {markers.spell(call).translate(str.maketrans(HOLES))!r}"


class Stage(Enum):
    """Where in its turn a model is."""

    START = auto()  # it may reason, or answer
    REASONING = auto()
    ANSWER = auto()  # any reasoning is over, and text or calls are yet to begin
    TEXT = auto()
    CALLS = auto()


@dataclass(frozen=True)
class Demands:
    """What a request asks of a turn that starts at `stage`. `format` is a rule's body, to which any text is held."""

    stage: Stage
    tools: Sequence[Tool] = ()
    must_call: bool = False
    parallel: bool = True
    format: str | None = None


def generic_calls(markers: Markers) -> CallSyntax:
    untagged = f'{{"name": "{NAME}", "arguments": '  # as small models often write it
    opening = markers.mark(f"<tool_call>{untagged}")
    closing = markers.mark("}</tool_call>")
    return CallSyntax(
        (opening,), (opening, untagged), JsonArguments(), f"{closing}\n{opening}", closing, is_generic=True
    )


def trigger(opening: str) -> str:
    """The start of an opening after which a call is sure to follow. Empty if only the tool's name can tell."""
    if starts_with_mark(opening):
        return opening[0]
    tag = TAG.match(opening) or re.match(r"<[\w:]+[= ]", opening)
    return tag[0] if tag else ""


def split_closing(closing: str) -> tuple[str, str, str]:
    """What closes a raw string: the white space before its first tag, that tag, and the rest."""
    stripped = closing.lstrip()
    tag = TAG.match(stripped)
    if tag is None:
        return "", closing, ""
    return closing.removesuffix(stripped), tag[0], stripped[tag.end() :]
