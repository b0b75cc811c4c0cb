"""What a turn is read into, and what every dialect writes its reply from."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's arguments. Together they are a JSON object, whatever syntax the model has."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The arguments are whole. A call that is cut short has no such event."""


Event = Text | Reasoning | CallStart | Arguments | CallEnd
