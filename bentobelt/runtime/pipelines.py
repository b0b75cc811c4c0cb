"""What a pipeline needs beyond being an async function: ordered fan-out, and timings for its stages."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio

Item = TypeVar("Item")
Result = TypeVar("Result")


class Timings:
    """For each stage, the time during which at least one of its calls was under way."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._open: dict[str, tuple[int, float]] = {}

    def change(self, name: str, by: int) -> None:
        now = time.monotonic()
        count, since = self._open.get(name, (0, now))
        if count:
            self.seconds[name] = self.seconds.get(name, 0) + now - since
        self._open[name] = count + by, now


timings: ContextVar[Timings | None] = ContextVar("timings", default=None)


@contextmanager
def stage(name: str) -> Iterator[None]:
    record = timings.get()
    if record:
        record.change(name, 1)
    try:
        yield
    finally:
        if record:
            record.change(name, -1)


async def fan_out(
    function: Callable[[Item], Awaitable[Result]], items: Iterable[Item], *, limit: int = 64
) -> list[Result]:
    """Call `function` on each item, `limit` at a time, and return the results in order. A failure cancels the rest."""
    if limit < 1:
        raise ValueError(f"limit must be 1 or more, not {limit}")
    results: list[Any] = list(items)
    pending = enumerate(results)

    async def work() -> None:
        for index, item in pending:
            results[index] = await function(item)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(min(limit, len(results))):
                tasks.start_soon(work)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return results
