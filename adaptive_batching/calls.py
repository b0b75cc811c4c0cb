"""The calls waiting on one batched function: rows in, each caller's own results out. Safe from any thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from adaptive_batching import rows as containers
from adaptive_batching.policy import Batching, Policy, Row


class QueueFull(Exception):
    """As many calls are waiting as the limit allows."""


class WrongResult(Exception):
    """The function did not return one result for each row."""


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower() if isinstance(error, RuntimeError) else ""
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message


@dataclass(eq=False)
class _Call:
    rows: Any
    count: int
    options: Mapping[str, Any]
    future: Future[Any] = field(default_factory=Future)
    results: dict[int, tuple[Any, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """Rows to run. Whoever takes one must `finish` or `fail` it."""

    rows: list[Row]
    size: int  # with the rows that fill it up to a fixed size
    started: float

    @property
    def options(self) -> Mapping[str, Any]:
        options: Mapping[str, Any] = self.rows[0].call.options
        return options

    def inputs(self) -> Any:
        rows = self.rows + self.rows[-1:] * (self.size - len(self.rows))
        return containers.gather((row.call.rows, row.place) for row in rows)


class BatchQueue:
    def __init__(
        self, name: str, batching: Batching, max_waiting: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._name, self._batching, self._max_waiting, self._clock = name, batching, max_waiting, clock
        self._policy = Policy(batching)
        self._lock = threading.RLock()
        self._calls: set[_Call] = set()
        self._waiting: set[_Call] = set()
        self._retries: deque[list[Row]] = deque()

    @property
    def waiting(self) -> int:
        """Calls of which no row has started."""
        return len(self._waiting)

    def submit(self, rows: Any, options: Mapping[str, Any]) -> Future[Any]:
        """Cancelling the future withdraws the rows that have not started."""
        call = _Call(rows, containers.count(rows), options)
        if not call.count:
            call.future.set_result(rows[:0] if hasattr(rows, "shape") else [])
            return call.future
        length = self._batching.length
        lengths = [length(row) for row in rows] if length else [1] * call.count
        with self._lock:
            if len(self._waiting) >= self._max_waiting:
                raise QueueFull(f"the queue of {self._name} is full: {self._max_waiting} calls are waiting")
            self._policy.add(call, (containers.layout(rows), dict(options)), lengths, self._clock())
            self._calls.add(call)
            self._waiting.add(call)
        call.future.add_done_callback(lambda _: self._forget(call))
        return call.future

    def take(self) -> Batch | float:
        """The next batch, or the seconds until there may be one, which is infinite if nothing waits."""
        with self._lock:
            now = self._clock()
            rows: list[Row] | float = []
            while self._retries and not rows:
                rows = [row for row in self._retries.popleft() if not row.call.future.done()]
            rows = rows or self._policy.plan(now)
            if not isinstance(rows, list):
                return rows
            self._waiting -= {row.call for row in rows}
            return Batch(rows, self._batching.filled(len(rows)), now)

    def finish(self, batch: Batch, results: Any) -> None:
        try:
            if (count := containers.count(results)) != batch.size:
                raise TypeError(f"it gave {count} for {batch.size}")
        except TypeError as error:
            self.fail(batch, WrongResult(f"{self._name} must return one result for each row, but {error}"))
            return
        places: dict[_Call, list[int]] = {}
        for index, row in enumerate(batch.rows):
            places.setdefault(row.call, []).append(index)
        complete = []
        with self._lock:
            now = self._clock()
            self._policy.finished(batch.rows, now - batch.started, len(self._calls), now)
            for call, indices in places.items():
                own = containers.gather((results, index) for index in indices)  # a copy: models reuse buffers
                call.results |= {batch.rows[index].place: (own, place) for place, index in enumerate(indices)}
                complete += [call] * (len(call.results) == call.count)
        for call in complete:
            with suppress(InvalidStateError):
                try:
                    call.future.set_result(containers.gather(call.results[place] for place in range(call.count)))
                except (ValueError, TypeError, RuntimeError) as error:
                    call.future.set_exception(WrongResult(f"{self._name} gave results that cannot be joined: {error}"))

    def fail(self, batch: Batch, error: BaseException) -> None:
        """Run the batch again in halves, until the call at fault is alone."""
        rows, calls = batch.rows, list(dict.fromkeys(row.call for row in batch.rows))
        with self._lock:
            if is_out_of_memory(error) and len(rows) > 1:
                self._policy.out_of_memory(rows)
                self._retries += rows[: len(rows) // 2], rows[len(rows) // 2 :]
                return
            if len(calls) > 1:
                first = set(calls[: len(calls) // 2])
                self._retries += (
                    [row for row in rows if row.call in first],
                    [row for row in rows if row.call not in first],
                )
                return
        with suppress(InvalidStateError):
            calls[0].future.set_exception(error)

    def _forget(self, call: _Call) -> None:
        with self._lock:
            self._calls.discard(call)
            self._waiting.discard(call)
            if len(call.results) < call.count:
                self._policy.remove(call)
