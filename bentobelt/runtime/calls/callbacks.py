"""Turning code that pushes items into a generator that is pulled."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

Item = TypeVar("Item")


def stream_callbacks(work: Callable[[Callable[[Item], None]], object]) -> Iterator[Item]:
    """Run `work(emit)`, and yield whatever it passes to `emit`.

    No thread is started: `emit` suspends `work` until the next item is asked for, so other streams get their
    turns. If the generator is closed, `emit` raises an exception that `except Exception` does not catch.
    """

    def emit(item: Item) -> None:
        if getcurrent() is not worker:
            raise RuntimeError("emit must be called from the thread that runs the work")
        worker.parent.switch(item)

    worker: Any = greenlet(work)
    try:
        item = worker.switch(emit)
        while not worker.dead:
            yield item
            worker.parent = getcurrent()  # whoever asks for the next item gets it
            item = worker.switch()
    finally:
        if not worker.dead:
            worker.parent = getcurrent()
            worker.throw()
