"""The event loops on which lanes do their work."""

import asyncio
import contextvars
import logging
import math
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import anyio

from bentobelt.runtime.calls.call import Waiter, wake
from bentobelt.runtime.calls.pacing import Pacing

logger = logging.getLogger(__name__)


class Command(NamedTuple):
    arguments: list[str]
    environment: Mapping[str, str]
    folder: str | None = None


WorkerCommand = Callable[[int], Command]  # that starts the worker of this number, with the service imported as here


class WorkLoop:
    """Its work is tasks, which take turns."""

    def __init__(self, loop: asyncio.AbstractEventLoop, pacing: Pacing | None = None) -> None:
        self.loop = loop
        self.pacing = pacing or Pacing(math.inf)
        self._tasks: set[asyncio.Task[None]] = set()
        self._deferred: list[Waiter] = []

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the loop has closed, and the replica's callers are told so
            self.loop.call_soon_threadsafe(function, *args, context=contextvars.Context())

    def spawn(self, work: Coroutine[Any, Any, None], context: contextvars.Context | None = None) -> asyncio.Task[None]:
        """From its own thread."""
        task = self.loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def wake_soon(self, waiter: Waiter | None) -> None:
        """Wake it with the others that this turn has for their event loop."""
        if waiter is not None:
            if not self._deferred:
                self.loop.call_soon(self._flush)
            self._deferred.append(waiter)

    async def turn(self) -> None:
        """Let every other task have its turn, before work that will keep the thread."""
        await asyncio.sleep(0)
        self._flush()

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Lanes catch all that a method raises, so this is a lane's own failure."""
        logger.error("A lane has failed", exc_info=error)

    def _flush(self) -> None:
        waiters = self._deferred
        self._deferred = []
        wake(waiters)


class ServerLoop(WorkLoop):
    """The loop of the server that a group is part of."""

    def __init__(self, loop: asyncio.AbstractEventLoop, worker_command: WorkerCommand | None = None) -> None:
        super().__init__(loop)
        self.worker_command = worker_command

    def start_thread(self, main: Callable[[], None]) -> None:
        """From any thread. It is one of AnyIO's, since BentoML's synchronous clients work on no other."""

        async def lend() -> None:
            await anyio.to_thread.run_sync(main, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))

        self.post(lambda: self.spawn(lend()))

    def release(self) -> None:
        """From any thread. The loop itself goes on."""
        self.post(self._cancel_tasks)
