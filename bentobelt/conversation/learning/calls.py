"""Learning how a model writes calls."""

import json
import re
from collections.abc import Callable
from typing import Any

from bentobelt.conversation.learning.samples import (
    ANSWER,
    ARGUMENTS,
    FIRST_KEY,
    IDS,
    NAMES,
    SECOND_KEY,
    VALUE,
    calling,
    shared_start,
)
from bentobelt.conversation.markers import MARK, Markers
from bentobelt.conversation.messages import Message
from bentobelt.conversation.notation import JSON, PYTHON, Notation
from bentobelt.conversation.syntax import ID, INDEX, KEY, NAME, CallSyntax, Frame, JsonArguments, Parameters

Turn = Callable[[Message], str]  # what a model would write for a message, after any reasoning

VALUES: dict[str, Any] = {
    "number": 7351,
    "boolean": True,
    "null": None,
    "array": [VALUE, {SECOND_KEY: True}],
    "object": {SECOND_KEY: [VALUE, True]},
}
AWKWARD = f"{VALUE}\n<&{VALUE}"
# Models also write these openings, though their templates never do. A grammar must not forbid them.
HABITS = {
    f"to=functions.{NAME}<|channel|>commentary": (
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
        f"<|channel|>commentary to=functions.{NAME}<|constrain|>json<|message|>",
        f"<|channel|>commentary to=functions.{NAME}<|message|>",
        f" to=functions.{NAME}<|channel|>commentary <|constrain|>json<|message|>",
    ),
    f'{{"name": "{NAME}", "parameters": ': (
        f'{{"type": "function", "name": "{NAME}", "parameters": ',
        f'<|python_tag|>{{"name": "{NAME}", "parameters": ',
        f'<|python_tag|>{{"type": "function", "name": "{NAME}", "parameters": ',
    ),
}


class Unlearnable(Exception):
    """Its message is the reason, and ends a sentence that begins "the template"."""


def learn_calls(turn: Turn, text: Frame, markers: Markers) -> CallSyntax:
    sample = turn(calling(ARGUMENTS))
    if VALUE not in sample:
        raise Unlearnable("writes no calls")
    arguments, written = _json_arguments(sample) or _parameters(turn, sample)
    opening, _, closing = sample.partition(written)
    if NAMES[0] not in opening:
        raise Unlearnable("does not write a tool's name before its arguments")

    _, *betweens = turn(calling(ARGUMENTS, count=3)).split(written)[:-1] or [""]
    between = None
    is_numbered = False
    if len(betweens) == 2:
        is_numbered = _with_holes(betweens[0], NAMES[1]) != _with_holes(betweens[1], NAMES[2])
        between = _with_holes(betweens[0], NAMES[1], is_numbered)
    opening = _with_holes(opening, NAMES[0], is_numbered)
    openings = (opening, *_habits(opening, markers))

    after_text = () if text.opening.strip() else openings
    before, answer, rest = turn(calling(ARGUMENTS, text=ANSWER)).partition(written)[0].partition(ANSWER)
    if answer and before.strip() == text.opening.strip() and NAMES[0] in rest:
        own = _with_holes(rest, NAMES[0], is_numbered)
        if own.lstrip() != opening.lstrip() or not after_text:
            after_text = (own, *after_text)
    return CallSyntax(openings, after_text, arguments, between, _with_holes(closing.rstrip()))


def _with_holes(text: str, name: str = "", is_numbered: bool = False) -> str:
    """`name` is of the call that this text opens. That of the call before is as free as an id."""
    if name:
        text = text.replace(name, NAME)
    text = re.sub("|".join(IDS + NAMES), ID, text)
    return re.sub(r"\b[0-9]\b", INDEX, text) if is_numbered else text


def _habits(opening: str, markers: Markers) -> list[str]:
    for start, others in HABITS.items():
        if markers.spell(opening).lstrip().startswith(start):
            marked = [markers.mark(other) for other in others]
            return [other for other in marked if "<|" not in other and other != opening]  # if it has their markers
    return []


def _json_arguments(sample: str) -> tuple[JsonArguments, str] | None:
    """With the sample's arguments, as they are written."""
    found = re.search(rf'\{{\s*"{FIRST_KEY}"\s*:\s*"{VALUE}"\s*\}}', sample)
    if found is None:
        return None
    return JsonArguments(flexible=found[0] != json.dumps(ARGUMENTS)), found[0]


def _parameters(turn: Turn, sample: str) -> tuple[Parameters, str]:
    """The parameters are what a call has more than a call without any."""
    without = turn(calling({}))
    call = Frame(shared_start(sample, without), "")
    call = call._replace(closing=without.removeprefix(call.opening))
    if not sample.endswith(call.closing):
        call = call._replace(closing=call.closing.lstrip())

    def written(arguments: dict[str, Any]) -> str:
        return turn(calling(arguments)).removeprefix(call.opening).removesuffix(call.closing)

    opening, key, rest = written(ARGUMENTS).partition(FIRST_KEY)
    string = _frame(rest, VALUE)
    if not key or string is None or not sample.endswith(call.closing):
        raise Unlearnable("writes arguments neither as JSON nor as named parameters")
    gap = written({FIRST_KEY: VALUE, SECOND_KEY: VALUE}).removeprefix(written(ARGUMENTS))
    separator = gap.partition(SECOND_KEY)[0].removesuffix(opening)
    if not string.closing or FIRST_KEY in separator:
        raise Unlearnable("writes parameters with no clear end")

    others = {kind: written({FIRST_KEY: value}).partition(FIRST_KEY)[2] for kind, value in VALUES.items()}
    notation = _notation(others["object"], string.closing)
    quoted = string.closing[0] in "\"'" and string.opening.endswith(string.closing[0])
    if quoted:
        string = Frame(string.opening[:-1], string.closing[1:])
    frames = {"string": string} | _other_frames(others, notation)
    if quoted:
        return Parameters(opening, separator, frames, PYTHON, quoted), written(ARGUMENTS)  # which takes in JSON
    wrapping = _wrapping(written({FIRST_KEY: AWKWARD}).partition(FIRST_KEY)[2], string)
    return Parameters(opening, separator, frames, notation, wrapping=wrapping), written(ARGUMENTS)


def _wrapping(after_key: str, string: Frame) -> Frame | None:
    whole = _frame(after_key, AWKWARD)
    if whole is None:
        return None
    wrapping = Frame(whole.opening.removeprefix(string.opening), whole.closing.removesuffix(string.closing))
    return wrapping if all(wrapping) else None


def _notation(written_object: str, quote: str) -> Notation:
    """JSON if it is none that we know, since any model can write that."""
    by_marker = [Notation(quote, ",", ":"), Notation(quote)] if re.fullmatch(MARK, quote) else []
    for notation in (PYTHON, *by_marker):
        if notation.write(VALUES["object"]) in written_object:
            return notation
    return JSON


def _other_frames(written: dict[str, str], notation: Notation) -> dict[str, Frame]:
    number = _frame(written["number"], str(VALUES["number"]))
    if number is None:
        raise Unlearnable("does not write numbers in arguments")
    frames = {}
    for kind, value in VALUES.items():
        frames[kind] = _frame(written[kind], notation.write(value)) or _frame(written[kind], str(value)) or number
    return frames


def _frame(after_key: str, value: str) -> Frame | None:
    opening, found, closing = after_key.replace(FIRST_KEY, KEY).rpartition(value)
    return Frame(opening, closing) if found else None
