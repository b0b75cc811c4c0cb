"""The threads on which the plain methods of a BentoML service's own class run."""

import asyncio
import functools
import math
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

import anyio

from adaptive_batching.calls import as_failure

END = object()

_in_progress: ContextVar[set[asyncio.Future[Any]] | None] = ContextVar("in_progress", default=None)


@asynccontextmanager
async def outlasting_threads() -> AsyncIterator[None]:
    """The block ends only when the work that it has begun on a thread does, even if it is cancelled."""
    work: set[asyncio.Future[Any]] = set()
    _in_progress.set(work)
    try:
        yield
    finally:
        if work:
            await asyncio.wait(work)


class SharedThreads:
    """As under BentoML, they are AnyIO's, and `count` of them run at once. It is used from the server's loop."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.prepare: Callable[[], None] = lambda: None  # on a thread, before each piece of work
        self._free = asyncio.Semaphore(count)
        self._limiter = anyio.CapacityLimiter(math.inf)  # AnyIO's own would be shared with the views of apps
        self._started: dict[int, float] = {}  # by thread, while it runs a method

    @property
    def would_wait_for_itself(self) -> bool:
        """Whether the calling thread is one of these, and none is free for a call that it makes."""
        return threading.get_ident() in self._started and self._free.locked()

    def reset(self) -> None:
        """For another event loop."""
        self._free = asyncio.Semaphore(self.count)

    def silence(self, now: float) -> float:
        """For how long the oldest piece of work has run."""
        return now - min(list(self._started.values()), default=now)

    def coroutine(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await self._run(functools.partial(function, *args, **kwargs))

        return coroutine

    def async_generator(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Its generator holds a thread only while it makes an item, or is closed."""

        @functools.wraps(function)
        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
            items = function(*args, **kwargs)
            try:
                while (item := await self._run(functools.partial(next, items, END))) is not END:
                    yield item
            finally:
                if items.gi_suspended:
                    await self._run(items.close)

        return async_generator

    async def _run(self, work: Callable[[], Any]) -> Any:
        """A thread cannot be stopped. So if this is cancelled once the work has begun, it ends when the work does."""
        async with self._free:
            running = asyncio.ensure_future(anyio.to_thread.run_sync(self._timed, work, limiter=self._limiter))
            if (in_progress := _in_progress.get()) is not None:
                in_progress.add(running)
                running.add_done_callback(in_progress.discard)
            try:
                return await asyncio.shield(running)
            finally:
                if not running.done():
                    await asyncio.gather(running, return_exceptions=True)

    def _timed(self, work: Callable[[], Any]) -> Any:
        thread = threading.get_ident()
        self._started[thread] = time.monotonic()
        try:
            self.prepare()
            return work()
        except (SystemExit, KeyboardInterrupt, StopIteration) as error:  # which would end the server, or never arrive
            raise as_failure(error) from error
        finally:
            del self._started[thread]
