"""One call's outputs, between the step that made them and their reader."""

import asyncio
from collections.abc import Sequence

from bentobelt.engine.messages import Output, Request

MAX_UNREAD = 256  # outputs, past which the call's requests are paused
MAX_TAKEN = 64  # outputs at once. Their reader encodes them on the event loop, which every stream needs


class Inbox:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.unfinished = len(requests)
        self.paused: list[Request] = []
        self._indices = {request: index for index, request in enumerate(requests)}
        self._unread: asyncio.Queue[Output] = asyncio.Queue()

    @property
    def is_behind(self) -> bool:
        return self._unread.qsize() >= MAX_UNREAD

    def put(self, output: Output) -> None:
        self._unread.put_nowait(output)

    async def take(self) -> list[tuple[int, Output]]:
        """One or more outputs, each with its request's index."""
        outputs = [await self._unread.get()]
        while len(outputs) < MAX_TAKEN and not self._unread.empty():
            outputs.append(self._unread.get_nowait())
        self.unfinished -= sum(1 for output in outputs if output.finish or output.error)
        return [(self._indices[output.request], output) for output in outputs]

    def caught_up(self) -> list[Request]:
        """The paused requests, once all has been read. They then count as paused no more."""
        if not self._unread.empty():
            return []
        paused = self.paused
        self.paused = []
        return paused
