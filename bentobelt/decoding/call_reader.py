"""Reading tool calls back from a model's text as it streams."""

from dataclasses import dataclass
from enum import Enum, auto

from bentobelt.decoding.text import StopFilter
from bentobelt.decoding.tools import CallSyntax


@dataclass(frozen=True)
class CallPiece:
    """Part of call number `index`. Its first part has the name."""

    index: int
    name: str | None
    arguments: str


class _Reading(Enum):
    CONTENT = auto()  # which calls may follow
    CONTENT_ONLY = auto()
    NAME = auto()
    ARGUMENTS = auto()


class CallReader:
    """Splits text that follows a `CallGrammar` into content and calls, however it is cut into pieces.

    Unless calls may come `after_prose`, a text that starts with anything else is content to its end.
    """

    def __init__(self, syntax: CallSyntax, after_prose: bool) -> None:
        self._syntax = syntax
        self._after_prose = after_prose
        self._reading = _Reading.CONTENT
        self._until_trigger = StopFilter([syntax.trigger])
        self._unread = ""
        self._json = _JsonScanner()
        self._call_count = 0

    @property
    def in_arguments(self) -> bool:
        return self._reading is _Reading.ARGUMENTS

    def add(self, text: str, last: bool = False) -> list[str | CallPiece]:
        content = ""
        if self._reading is _Reading.CONTENT_ONLY:
            content = text
        elif self._reading is _Reading.CONTENT:
            content = self._read_content(text, last)
        else:
            self._unread += text
        pieces: list[str | CallPiece] = [content] if content else []
        while self._unread:
            piece = self._read_arguments() if self.in_arguments else self._read_name()
            if piece is None:
                break
            pieces.append(piece)
        return pieces

    def _read_content(self, text: str, last: bool) -> str:
        until_trigger = self._until_trigger
        content = until_trigger.add(text)
        if content and not self._after_prose:
            self._reading = _Reading.CONTENT_ONLY
            return content + until_trigger.flush() + until_trigger.rest
        if last:
            content += until_trigger.flush()
        if until_trigger.stopped:
            self._reading = _Reading.NAME
            self._unread = until_trigger.rest
        return content

    def _read_name(self) -> CallPiece | None:
        """None until all of the name has come, and for what closes the last call."""
        lead = self._syntax.between if self._call_count else self._syntax.opening
        if lead is None or not self._unread.startswith(lead):
            return None
        name, middle, rest = self._unread.removeprefix(lead).partition(self._syntax.middle)
        if not middle:
            return None
        self._unread = rest
        self._reading = _Reading.ARGUMENTS
        self._call_count += 1
        return CallPiece(index=self._call_count - 1, name=name, arguments="")

    def _read_arguments(self) -> CallPiece:
        end = self._json.find_end(self._unread)
        if end is None:
            end = len(self._unread)
        else:
            self._reading = _Reading.NAME
        arguments = self._unread[:end]
        self._unread = self._unread[end:]
        return CallPiece(index=self._call_count - 1, name=None, arguments=arguments)


class _JsonScanner:
    """Follows the brackets of a JSON object that comes in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, piece: str) -> int | None:
        """How much of the piece completes the object, or None if it goes on."""
        for length, char in enumerate(piece, 1):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = char == "\\"
                self._in_string = char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{[":
                self._depth += 1
            elif char in "}]":
                self._depth -= 1
            if self._depth <= 0:
                return length
        return None
