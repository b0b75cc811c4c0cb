"""One call of a method: a bounded channel from the replica's thread to a caller in any thread or event loop."""

import asyncio
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from bentobelt.runtime.declaration import Method
from bentobelt.runtime.telemetry import tracing

BUFFERED_ITEMS = 32  # a stream pauses when its reader is this far behind
END = object()

Waiter = asyncio.Future[None] | threading.Event


def wake(waiters: Iterable[Waiter | None]) -> None:
    """Each event loop is woken once, however many of its futures there are."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for waiter in waiters:
        if isinstance(waiter, threading.Event):
            waiter.set()
        elif waiter is not None:
            by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Call:
    """A plain result is a stream of one item. `put` and `end` return the reader for the producer to `wake`."""

    def __init__(
        self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any], trace: tracing.CallTrace | None = None
    ) -> None:
        self.method = method
        self.args = args
        self.kwargs = kwargs
        self.trace = trace
        self.context = contextvars.copy_context()
        self.context.run(tracing.current.set, trace)
        self.created = time.monotonic()
        self.cancelled = False
        self.load = method.load(*args, **kwargs) if method.load else 1  # what it weighs for `least_loaded`
        self.on_read: Callable[[], object] | None = None  # for each item that is taken, in the reader's thread
        self._lock = threading.Lock()
        self._items: deque[Any] = deque()
        self._ended = False
        self._error: BaseException | None = None
        self._reader: Waiter | None = None
        self._writer: Waiter | None = None
        self._on_cancel: Callable[[], object] | None = None

    @property
    def has_ended(self) -> bool:
        return self._ended

    @property
    def has_news(self) -> bool:
        """So that `read` would not wait."""
        return bool(self._items) or self._ended

    def put(self, item: Any) -> Waiter | None:
        with self._lock:
            if not self._ended:
                self._items.append(item)
            return self._take_reader()

    def end(self, error: BaseException | None = None) -> Waiter | None:
        """Only the first end counts."""
        with self._lock:
            return self._end(error)

    async def room(self) -> None:
        """Wait until the reader has caught up enough for another item."""
        with self._lock:
            if self._has_room() or self.cancelled:
                return
            writer = asyncio.get_running_loop().create_future()
            self._writer = writer
        await writer

    def on_cancel(self, action: Callable[[], object]) -> None:
        """Replaces the action set before. It runs in the thread that cancels, or here if that has happened."""
        with self._lock:
            if not self._ended:
                self._on_cancel = action
            is_cancelled = self.cancelled
        if is_cancelled:
            action()

    def cancel(self, error: BaseException | None = None) -> None:
        """The work stops when it next can. The reader, if there still is one, gets `error` now."""
        with self._lock:
            if self._ended:
                return
            # It ends under the same lock. Otherwise the work could see `cancelled`, and end it first, as if cleanly.
            action = self._on_cancel
            waiters = [self._end(error), self._writer]
            self.cancelled = True
        wake(waiters)
        if action:
            action()

    def wait(self) -> None:
        """Until it has news."""
        while (waiter := self._reader_if_empty(threading.Event)) is not None:
            waiter.wait()

    async def async_wait(self) -> None:
        create_future = asyncio.get_running_loop().create_future
        while (waiter := self._reader_if_empty(create_future)) is not None:
            await waiter

    def read(self) -> Any:
        """The next item, or END."""
        self.wait()
        return self._take()

    async def async_read(self) -> Any:
        if self._items:
            await asyncio.sleep(0)  # a fast stream must not keep the event loop to itself
        await self.async_wait()
        return self._take()

    def _has_room(self) -> bool:
        return len(self._items) < BUFFERED_ITEMS if self.method.reads_ahead else self._reader is not None

    def _end(self, error: BaseException | None) -> Waiter | None:
        if not self._ended:
            self._ended = True
            self._error = error
            self._on_cancel = None
        return self._take_reader()

    def _take_reader(self) -> Waiter | None:
        reader = self._reader
        self._reader = None
        return reader

    def _reader_if_empty(self, create_waiter: Callable[[], Any]) -> Any:
        """Something for the reader to wait on, or None if there is an item or an end to take."""
        with self._lock:
            if self._items or self._ended:
                self._reader = None
            else:
                self._reader = create_waiter()
            reader = self._reader
            writer = self._take_writer()
        if writer:
            wake([writer])
        return reader

    def _take(self) -> Any:
        with self._lock:
            if not self._items:
                if self._error is not None:
                    raise self._error
                return END
            item = self._items.popleft()
            writer = self._take_writer()
        if writer:
            wake([writer])
        if self.on_read:
            self.on_read()
        return item

    def _take_writer(self) -> Waiter | None:
        writer = self._writer
        if writer is None or not self._has_room():
            return None
        self._writer = None
        return writer
