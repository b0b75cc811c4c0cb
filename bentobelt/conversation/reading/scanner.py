"""A cursor in a text that is still being written.

Each way of reading is a generator, which yields when it needs more text. So what is read never depends on how the
text was cut into pieces.
"""

from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple, TypeVar

import regex

from bentobelt.conversation.markers import MARK
from bentobelt.conversation.notation import Notation

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]
Cues = Mapping[str, regex.Pattern[str]]  # by any names

SCALAR = regex.compile(r"[\w.+-]*")


class Found(NamedTuple):
    cue: str
    match: regex.Match[str]


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.is_closed = False  # no more will come
        self.ran_out = False  # the last `expect` might have found something, had more come

    def expect(self, cues: Cues) -> Reading[Found | None]:
        """Takes the longest cue that stands at the cursor."""
        while True:
            matches = {name: cue.match(self.unread, partial=True) for name, cue in cues.items()}
            found = [Found(name, match) for name, match in matches.items() if match]
            self.ran_out = any(each.match.partial for each in found)
            if self.is_closed or not self.ran_out:
                return self._take_longest([each for each in found if not each.match.partial])
            yield

    def until(self, cues: Cues, sink: Sink, must_come: bool = False) -> Reading[Found | None]:
        """Passes text on up to the first cue, and takes that. None at the end of the text.

        If the text ends with the start of a cue, that is dropped if a cue `must_come`, or if it holds a marker.
        """
        while True:
            matches = [cue.search(self.unread, partial=True) for cue in cues.values()]
            self._pass_on(min((match.start() for match in matches if match), default=len(self.unread)), sink)
            if self.unread:
                found = yield from self.expect(cues)
                if found:
                    return found
                if self.ran_out and (must_come or regex.search(MARK, self.unread)):
                    return None
                self._pass_on(1, sink)
            elif self.is_closed:
                return None
            else:
                yield

    def skip_space(self) -> Reading[None]:
        while not (text := self.unread.lstrip()) and not self.is_closed:
            self.unread = ""
            yield
        self.unread = text

    def value(self, notation: Notation, sink: Sink) -> Reading[bool]:
        """Passes on one value. Returns whether it was whole."""
        while not self.unread:
            if self.is_closed:
                return False
            yield
        if self.unread[0] not in "[{\"'" + notation.quote:
            return (yield from self._scalar(sink))
        nesting = _Nesting(notation)
        while (end := nesting.find_end(self.unread)) is None:
            self._pass_on(len(self.unread), sink)
            if self.is_closed:
                return False
            yield
        self._pass_on(end, sink)
        return True

    def _scalar(self, sink: Sink) -> Reading[bool]:
        while SCALAR.fullmatch(self.unread):
            if self.is_closed:
                return False
            yield
        self._pass_on(len(SCALAR.findall(self.unread)[0]), sink)
        return True

    def _take_longest(self, found: list[Found]) -> Found | None:
        longest = max(found, key=lambda each: each.match.end(), default=None)
        if longest:
            self.unread = self.unread[longest.match.end() :]
        return longest

    def _pass_on(self, length: int, sink: Sink) -> None:
        if length:
            sink(self.unread[:length])
            self.unread = self.unread[length:]


class _Nesting:
    """Follows the brackets and quotes of a value that comes in pieces."""

    def __init__(self, notation: Notation) -> None:
        self._has_escapes = notation.has_escapes
        self._quotes = "\"'" if notation.has_escapes else notation.quote
        self._depth = 0
        self._open_quote = ""
        self._escaped = False

    def find_end(self, piece: str) -> int | None:
        """How much of the piece completes the value, or None if it goes on."""
        for length, char in enumerate(piece, 1):
            if self._escaped:
                self._escaped = False
            elif char == self._open_quote:
                self._open_quote = ""
            elif self._open_quote:
                self._escaped = self._has_escapes and char == "\\"
            elif char in self._quotes:
                self._open_quote = char
            elif char in "{[":
                self._depth += 1
            elif char in "}]":
                self._depth -= 1
            if self._depth <= 0 and not self._open_quote:
                return length
        return None
