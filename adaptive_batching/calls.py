"""The calls waiting on one batched function: rows in, each caller's own results out. Safe from any thread."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from adaptive_batching import containers
from adaptive_batching.batch import Batch as Batch
from adaptive_batching.batch import QueuedCall, Reordered
from adaptive_batching.policy import Batching, Policy, Row
from adaptive_batching.rows import Ambiguous, Table, has_any_length, read

logger = logging.getLogger(__name__)

MAX_LENGTH = 2**31  # of a row, so that sums of them stay within 64 bits
TWO_WAYS = "a tuple that can be read in two ways"
ANNOTATE = "annotate it as list[...] if it has an item for each row, or as tuple[A, B] if it holds columns"


class QueueFull(Exception):
    """As many calls are waiting as the limit allows."""


class WrongResult(Exception):
    """The function did not return one result for each row."""


def is_out_of_memory(error: BaseException) -> bool:
    message = str(error).lower() if isinstance(error, RuntimeError) else ""
    return isinstance(error, MemoryError) or "out of memory" in message or "can't allocate memory" in message


def as_failure(error: BaseException) -> Exception:
    """As it can be raised in a caller. SystemExit would end the caller's process, and no future takes StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    failure = RuntimeError(f"the call ended with {type(error).__name__}({error})")
    failure.__cause__ = error
    return failure


@dataclass(frozen=True)
class _Retry:
    rows: list[Row]
    size: int | None = None  # if it is to be filled up further than usual


class BatchQueue:
    """`returns` is the function's return annotation, which tells how to read a tuple."""

    def __init__(
        self,
        name: str,
        batching: Batching,
        max_waiting: int,
        clock: Callable[[], float] = time.monotonic,
        returns: Any = None,
    ) -> None:
        self._name = name
        self._batching = batching
        self._max_waiting = max_waiting
        self._clock = clock
        # With one size, no other can tell two readings apart.
        has_one_size = len(set(batching.sizes)) == 1 or batching.max_size == 1
        self._returns = list if has_one_size and has_any_length(returns) else returns
        self._policy = Policy(batching)
        self._lock = threading.RLock()
        self._calls: set[QueuedCall] = set()
        self._waiting: set[QueuedCall] = set()
        self._retries: deque[_Retry] = deque()
        self._warned: set[str] = set()

    @property
    def waiting(self) -> int:
        """Calls of which no row has started."""
        return len(self._waiting)

    def read(self, rows: Any, annotation: Any = None) -> Table | None:
        """None if the rows can be read in two ways. Raises a TypeError if in none."""
        try:
            return read(rows, annotation)
        except Ambiguous:
            self._warn_once(f"was given {TWO_WAYS}, so such calls run whole and alone: {ANNOTATE}")
            return None

    def submit(self, rows: Any, options: Mapping[str, Any], annotation: Any = None) -> Future[Any]:
        """Cancelling the future withdraws the rows that have not started."""
        return self.enqueue(QueuedCall(rows, self.read(rows, annotation), options))

    def enqueue(self, call: QueuedCall) -> Future[Any]:
        if call.table is not None and not call.count:
            no_results = call.rows[:0] if hasattr(call.rows, "shape") else []
            call.future.set_result(no_results)
            return call.future
        lengths = self._lengths(call)
        unique = object()  # which is equal to no other
        layout = unique if call.table is None else call.table.layout
        with self._lock:
            if len(self._waiting) >= self._max_waiting:
                raise QueueFull(f"the queue of {self._name} is full: {self._max_waiting} calls are waiting")
            self._policy.add(call, (layout, call.key, dict(sorted(call.options.items()))), lengths, self._clock())
            self._calls.add(call)
            self._waiting.add(call)
        call.future.add_done_callback(lambda _: self._forget(call))
        return call.future

    def take(self, max_seconds: float = math.inf) -> Batch | float:
        """The next batch, cut to run within `max_seconds`. Or the seconds until there may be one, if ever."""
        with self._lock:
            now = self._clock()
            batch = self._next(now, max_seconds)
            while isinstance(batch, Batch) and batch.mixes_labels:
                self._part_callers(batch)
                batch = self._next(now, max_seconds)
            if isinstance(batch, Batch):
                self._waiting.difference_update(batch.calls)
                self._warn_of_paired_options(batch)
            return batch

    def finish(self, batch: Batch, results: Any) -> None:
        """Whatever goes wrong from here on reaches the batch's callers."""
        first = batch.calls[0]
        try:
            if first.table is None:
                _resolve(first, batch.uncut(results, self._returns))
                return
            shares = batch.cut(_without_failures(batch, results), self._returns, self._batching.retry)
        except Ambiguous:
            self._settle_ambiguity(batch, results)
            return
        except Reordered:
            if not self._batching.retry:
                self.reject(batch, WrongResult(f"{self._name} must return its results in the order of its rows"))
            elif len(batch.calls) > 1:
                self._part_callers(batch)
            else:
                self._halve(batch)
            return
        except Exception as error:
            wrong = WrongResult(f"{self._name} must return one result for each row, but {error}")
            self.fail(batch, error if is_out_of_memory(error) else wrong)
            return
        with self._lock:
            now = self._clock()
            self._policy.finished(batch.rows, now - batch.started, len(self._calls), now)
            for call, share in shares.items():
                call.results |= share
                if len(call.results) % self._batching.max_rows == 0 or len(call.results) == call.count:
                    self._policy.queue_next_piece(call, now)
            complete = [call for call in shares if len(call.results) == call.count]
        for call in complete:
            try:
                _resolve(call, call.joined_results())
            except Exception as error:
                _reject(call, WrongResult(f"{self._name} gave results that cannot be joined: {error}"))

    def fail(self, batch: Batch, error: BaseException) -> None:
        """Run the batch again in halves, until the call at fault is alone. Without `retry`, all its calls fail."""
        is_too_large = is_out_of_memory(error) and len(batch.rows) > 1
        if is_too_large:
            with self._lock:
                self._policy.out_of_memory(batch.rows)
        if self._batching.retry and is_too_large:
            self._halve(batch)
        elif self._batching.retry and len(batch.calls) > 1:
            self._part_callers(batch)
        else:
            self.reject(batch, error)

    def reject(self, batch: Batch, error: BaseException) -> None:
        """Fail all its calls, with no second run."""
        for call in batch.calls:
            _reject(call, error)

    def _lengths(self, call: QueuedCall) -> list[int]:
        length = self._batching.length
        if length is None or call.table is None:
            return [1] * call.count
        measured = [length(call.table.row(place)) for place in range(call.count)]
        try:
            return [min(math.ceil(each), MAX_LENGTH) for each in measured]
        except (TypeError, ValueError, OverflowError) as error:
            raise WrongResult(f"the length function of {self._name} must return a number: {error}") from None

    def _next(self, now: float, max_seconds: float) -> Batch | float:
        while self._retries:
            retry = self._retries.popleft()
            if rows := [row for row in retry.rows if not row.call.future.done()]:
                return Batch(rows, retry.size or self._batching.filled(len(rows)), now)
        planned = self._policy.plan(now, max_seconds)
        if not isinstance(planned, list):
            return planned
        return Batch(planned, self._batching.filled(len(planned)), now)

    def _part_callers(self, batch: Batch) -> None:
        calls = batch.calls
        first = set(calls[: len(calls) // 2])
        with self._lock:
            self._retries.append(_Retry([row for row in batch.rows if row.call in first]))
            self._retries.append(_Retry([row for row in batch.rows if row.call not in first]))

    def _halve(self, batch: Batch) -> None:
        middle = len(batch.rows) // 2
        with self._lock:
            self._retries.append(_Retry(batch.rows[:middle]))
            self._retries.append(_Retry(batch.rows[middle:]))

    def _settle_ambiguity(self, batch: Batch, results: Any) -> None:
        if self._batching.retry:
            self._run_at_another_size(batch, results)
        elif batch.is_one_whole_call:
            _resolve(batch.calls[0], results)
        else:
            self.reject(batch, WrongResult(f"{self._name} returned {TWO_WAYS}: {ANNOTATE}"))

    def _run_at_another_size(self, batch: Batch, results: Any) -> None:
        """A tuple of columns can be mistaken for a tuple of rows only in a batch that is as long as the tuple."""
        self._warn_once(f"returned {TWO_WAYS}, so such batches run again in parts: {ANNOTATE}")
        sizes = self._batching.sizes or range(1, self._batching.max_size + 1)
        larger = min((size for size in sizes if size > batch.size), default=None)
        is_filled_further = batch.size > self._batching.filled(len(batch.rows))
        call = batch.calls[0]
        if len(set(sizes)) == 1 and batch.is_one_whole_call:
            _resolve(call, results)
        elif len(batch.rows) > 1:
            self._halve(batch)
        elif larger and not is_filled_further:
            with self._lock:
                self._retries.append(_Retry(batch.rows, larger))
        else:
            _reject(call, WrongResult(f"{self._name} returned {TWO_WAYS}: {ANNOTATE}"))

    def _warn_of_paired_options(self, batch: Batch) -> None:
        for call in batch.calls:
            for name, value in call.options.items():
                has_rows = isinstance(value, tuple) or containers.is_container(value)
                if has_rows and len(value) == call.count and batch.splits(call):
                    advice = "If it pairs with them, name it as rows too, as in @method(rows=...)"
                    self._warn_once(f"split a call's rows, but not {name!r}, which is just as long. {advice}")

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning("%s %s", self._name, problem)

    def _forget(self, call: QueuedCall) -> None:
        with self._lock:
            self._calls.discard(call)
            self._waiting.discard(call)
            if len(call.results) < call.count:
                self._policy.remove(call)


def _without_failures(batch: Batch, results: Any) -> Any:
    """An exception in a row's place fails that row's call and no other."""
    holds_objects = getattr(results, "ndim", 0) == 1 and str(getattr(results, "dtype", "")) == "object"
    if not (isinstance(results, list | tuple) or holds_objects) or len(results) != batch.size:
        return results
    failures = [
        (row, result) for row, result in zip(batch.rows, results, strict=False) if isinstance(result, Exception)
    ]
    for row, error in sorted(failures, key=lambda failure: failure[0].place):
        if not row.call.future.done():
            row.call.failed_row = row.place
            _reject(row.call, as_failure(error))
    if holds_objects or not failures:
        return results
    return [None if isinstance(result, Exception) else result for result in results]


def _resolve(call: QueuedCall, result: Any) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        call.future.set_result(result)


def _reject(call: QueuedCall, error: BaseException) -> None:
    with suppress(InvalidStateError):
        call.future.set_exception(error)
