"""What a dialect does with a generation's outputs."""

from abc import ABC, abstractmethod

from starlette.responses import Response

from bentobelt.engine.messages import Output, Request
from bentobelt.serving.http import replies


class Writer(ABC):
    """One reply. Making it renders, tokenizes and compiles, which can be slow.

    A stream gives each output to `events`, with its request's index. A whole reply gives each to `collect`.
    """

    requests: list[Request]

    @abstractmethod
    def events(self, index: int, output: Output) -> list[bytes]: ...

    def last_events(self) -> list[bytes]:
        return []

    def error_event(self, error: Exception) -> bytes:
        """In place of the rest of a stream."""
        return replies.error_event(error)

    @abstractmethod
    def collect(self, index: int, output: Output) -> None: ...

    @abstractmethod
    def whole(self) -> Response: ...
