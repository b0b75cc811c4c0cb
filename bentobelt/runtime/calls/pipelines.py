"""What a pipeline needs beyond being an async function: ordered fan-out, and timings for its stages."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio

Item = TypeVar("Item")
Result = TypeVar("Result")


class Timings:
    """For each stage, the time during which at least one of its calls was under way."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._open_calls: Counter[str] = Counter()
        self._counted_until: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._count_time(name)
        self._open_calls[name] += 1
        try:
            yield
        finally:
            self._count_time(name)
            self._open_calls[name] -= 1

    def milliseconds(self) -> dict[str, float]:
        return {name: round(1000 * seconds, 1) for name, seconds in self.seconds.items()}

    def _count_time(self, name: str) -> None:
        now = time.monotonic()
        if self._open_calls[name]:
            self.seconds[name] = self.seconds.get(name, 0) + now - self._counted_until[name]
        self._counted_until[name] = now


timings: ContextVar[Timings | None] = ContextVar("timings", default=None)


def stage(name: str) -> AbstractContextManager[None]:
    record = timings.get()
    return record.stage(name) if record else nullcontext()


async def fan_out(
    function: Callable[[Item], Awaitable[Result]], items: Iterable[Item], *, limit: int = 64
) -> list[Result]:
    """Call `function` on each item, `limit` at a time, and return the results in order. A failure cancels the rest."""
    if limit < 1:
        raise ValueError(f"limit must be 1 or more, not {limit}")
    results: list[Any] = list(items)  # each item is replaced by its result
    pending = enumerate(results)  # shared by the workers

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
