"""Reading a turn into events."""

import functools
from collections.abc import Sequence

import regex

from bentobelt.conversation.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from bentobelt.conversation.markers import Markers, starts_with_mark
from bentobelt.conversation.notation import JSON
from bentobelt.conversation.reading.parameters import ParameterReader
from bentobelt.conversation.reading.scanner import Cues, Found, Reading, Scanner, Sink
from bentobelt.conversation.syntax import NAME, PATTERNS, TAG, Demands, Parameters, Stage, Syntax, trigger

SPACE = r"\s{0,16}"  # before a marker, where it belongs to no text


class TurnCues:
    """What the readers of one request look for. Text that is held to a format is text to its end."""

    def __init__(self, syntax: Syntax, demands: Demands) -> None:
        self.syntax = syntax
        self.stage = demands.stage
        self.has_bare_text = not demands.must_call and not syntax.text.opening.strip()
        tools = {tool.name: tool.parameters for tool in demands.tools}
        self._names = "|".join(map(regex.escape, sorted(tools, key=len, reverse=True)))
        self.at_start: dict[str, regex.Pattern[str]] = {}
        self.in_reasoning: dict[str, regex.Pattern[str]] = {}
        self.instead_of_reasoning: Cues = {}  # that the prompt has opened
        self.in_text: dict[str, regex.Pattern[str]] = {}
        self.after_call: Cues = {}
        self.parameters: dict[str, ParameterReader] = {}

        if syntax.reasoning:
            self.at_start["reasoning"] = self._spaced(syntax.reasoning.opening)
            self.at_start["answer"] = self.in_reasoning["answer"] = self._spaced(syntax.reasoning.closing)
        if syntax.text.opening.strip():
            self.at_start["text"] = self._spaced(syntax.text.opening)
        if starts_with_mark(syntax.text.opening):
            self.in_reasoning["text"] = self.at_start["text"]
        if TAG.match(syntax.text.closing):
            self.in_text["closing"] = self._spaced(syntax.text.closing)
        if not tools:
            return

        calls = syntax.calls
        self.at_start |= self._calls(calls.openings)
        self.instead_of_reasoning = self._calls([each for each in calls.openings if starts_with_mark(each.lstrip())])
        if demands.format is None:
            self.in_text |= self._calls(calls.after_text)
        if demands.parallel and calls.between is not None:
            self.after_call = {"call": regex.compile(self._pattern(calls.between))}
        if isinstance(calls.arguments, Parameters):
            self.parameters = {name: ParameterReader(calls.arguments, schema) for name, schema in tools.items()}

    def _calls(self, openings: Sequence[str]) -> Cues:
        """A trigger without the rest of its opening is a call that was cut short."""
        cues = {f"call {index}": self._spaced(opening) for index, opening in enumerate(openings)}
        triggers = {trigger(opening.lstrip()) for opening in openings} - {""}
        shared = (*(self.syntax.reasoning or ()), *self.syntax.text)
        for index, start in enumerate(triggers):
            if not any(other.startswith(start) for other in shared):
                cues[f"trigger {index}"] = self._spaced(start)
        return cues

    def _spaced(self, form: str) -> regex.Pattern[str]:
        return regex.compile(SPACE + self._pattern(form.lstrip()))

    def _pattern(self, form: str) -> str:
        holes = PATTERNS | {NAME: f"(?P<name>{self._names})"}
        pattern = "".join(holes.get(char) or regex.escape(char) for char in form)
        if form[-1:] in holes:  # or it would end before a longer name does
            return pattern + r"(?=[^\w.-])"
        return pattern


class TurnReader:
    """Takes text with marks. It trusts calls to follow their grammar, and takes all else as it comes."""

    def __init__(self, cues: TurnCues, markers: Markers) -> None:
        self.stage = cues.stage
        self.is_done = False  # nothing that follows would be read
        self._cues = cues
        self.marks = markers.marks
        self._markers = markers
        self._scanner = Scanner()
        self._events: list[Event] = []

    @property
    def is_in_marker(self) -> bool:
        """Whether the text so far may end inside a marker."""
        return bool(self._scanner.unread.strip())

    @property
    def unread_length(self) -> int:
        return len(self._scanner.unread)

    def add(self, text: str, last: bool = False) -> list[Event]:
        self._scanner.unread += text
        self._scanner.is_closed = last
        next(self._reading, None)
        events = self._events
        self._events = []
        return events

    @functools.cached_property
    def _reading(self) -> Reading[None]:
        """Made late, since a generator cannot be sent to the engine's process."""
        return self._turn()

    def _turn(self) -> Reading[None]:
        found = None
        if self.stage is not Stage.TEXT:
            found = yield from self._until_answer()
        while found is None or found.cue in ("text", "closing"):
            self.stage = Stage.TEXT
            found = yield from self._scanner.until(self._cues.in_text, lambda text: self._say(Text, text))
            if found is None:
                return
        self.stage = Stage.CALLS
        if found.cue.startswith("call"):
            yield from self._calls(found.match["name"])
            self.is_done = True

    def _until_answer(self) -> Reading[Found | None]:
        """Returns the cue that the answer begins with, if any."""
        scanner = self._scanner
        follows_marker = self.stage is not Stage.START or self._cues.syntax.text.opening.isspace()
        if self.stage is Stage.REASONING and (call := (yield from scanner.expect(self._cues.instead_of_reasoning))):
            return call
        while True:
            if self.stage is Stage.REASONING:
                yield from scanner.skip_space()
                found = yield from scanner.until(self._cues.in_reasoning, lambda text: self._say(Reasoning, text))
                if found is None:
                    scanner.unread = ""
            else:
                found = yield from scanner.expect(self._cues.at_start)
            if found is None or found.cue not in ("reasoning", "answer"):
                break
            self.stage = Stage.REASONING if found.cue == "reasoning" else Stage.ANSWER
            follows_marker = True
            yield from scanner.skip_space()
        if found is None and scanner.ran_out and scanner.is_closed and not self._cues.has_bare_text:
            scanner.unread = ""  # an opening that was cut short
        if found is None and follows_marker:
            yield from scanner.skip_space()
        return found

    def _calls(self, name: str) -> Reading[None]:
        """In the generic syntax, a model that repeats a call has nothing more to say."""
        drops_repeats = self._cues.syntax.calls.is_generic
        earlier: list[tuple[str, str]] = []
        while True:
            pieces: list[str] = []
            if drops_repeats and earlier:
                is_whole = yield from self._arguments(name, pieces.append)
                if (name, "".join(pieces)) in earlier:
                    return
                self._events.append(CallStart(name))
                self._say(Arguments, "".join(pieces))
            else:
                self._events.append(CallStart(name))
                is_whole = yield from self._arguments(name, self._streaming(pieces))
            if not is_whole:
                return
            self._events.append(CallEnd())
            earlier.append((name, "".join(pieces)))
            found = yield from self._scanner.expect(self._cues.after_call)
            if found is None:
                return
            name = found.match["name"]

    def _arguments(self, name: str, sink: Sink) -> Reading[bool]:
        if name in self._cues.parameters:
            return self._cues.parameters[name].read(self._scanner, sink)
        return self._scanner.value(JSON, sink)

    def _streaming(self, pieces: list[str]) -> Sink:
        def sink(text: str) -> None:
            pieces.append(text)
            self._say(Arguments, text)

        return sink

    def _say(self, kind: type[Text | Reasoning | Arguments], marked: str) -> None:
        if text := self._markers.show(marked):
            self._events.append(kind(text))
