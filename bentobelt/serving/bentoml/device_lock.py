"""Letting the event loops of several threads take turns, as if their work were on one."""

import selectors
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class DeviceLock:
    """A lock that goes to whoever has waited longest. A plain one would go back to the thread that has just had it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._is_taken = False
        self._line: deque[threading.Event] = deque()

    def take(self) -> None:
        with self._guard:
            if not self._is_taken:
                self._is_taken = True
                return
            called = threading.Event()
            self._line.append(called)
        called.wait()

    def give(self) -> None:
        with self._guard:
            if self._line:
                self._line.popleft().set()
            else:
                self._is_taken = False


class LockingSelector(selectors.DefaultSelector):
    """An event loop's selector. Once it has a `device_lock`, the loop runs its callbacks only while it holds that."""

    def __init__(self) -> None:
        super().__init__()
        self.device_lock: DeviceLock | None = None
        self._taken: DeviceLock | None = None

    def select(self, timeout: float | None = None) -> Any:
        self._give()
        events = super().select(timeout)
        if device_lock := self.device_lock:
            device_lock.take()
            self._taken = device_lock
        return events

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """For a callback that blocks until another loop has done something."""
        device_lock = self._taken
        self._give()
        try:
            yield
        finally:
            if device_lock:
                device_lock.take()
                self._taken = device_lock

    def close(self) -> None:
        self._give()
        super().close()

    def _give(self) -> None:
        if self._taken:
            self._taken.give()
            self._taken = None
