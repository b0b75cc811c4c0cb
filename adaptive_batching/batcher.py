"""A batcher with a thread of its own, for use without BentoML."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from adaptive_batching.calls import Batch, BatchQueue, as_failure
from adaptive_batching.policy import Batching
from adaptive_batching.rows import annotations


class Batcher:
    """Runs `function(rows, **options)` on one thread, over the rows of all the threads and coroutines that call.

    Past `max_waiting` waiting calls, a call raises QueueFull.
    """

    def __init__(
        self, function: Callable[..., Any], batching: Batching | None = None, *, max_waiting: int = 2048
    ) -> None:
        name = getattr(function, "__qualname__", repr(function))
        annotated = annotations(function)
        self._function = function
        parameters = list(inspect.signature(function).parameters) if annotated else []  # a builtin has no signature
        self._rows_annotation = annotated.get(parameters[0]) if parameters else None
        self._queue = BatchQueue(name, batching or Batching(), max_waiting, returns=annotated.get("return"))
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name=f"batcher-{name}", daemon=True)
        self._thread.start()

    def run(self, rows: Any, /, **options: Any) -> Any:
        """One result for each row, in order."""
        return self._submit(rows, options).result()

    async def async_run(self, rows: Any, /, **options: Any) -> Any:
        """As `run`. If it is cancelled, rows that have not started never do."""
        return await asyncio.wrap_future(self._submit(rows, options))

    def close(self) -> None:
        """Finish the calls in hand, and refuse any more."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, rows: Any, options: dict[str, Any]) -> Future[Any]:
        with self._changed:
            if self._closed:
                raise RuntimeError("the batcher is closed")
            self._changed.notify()
            return self._queue.submit(rows, options, self._rows_annotation)

    def _serve(self) -> None:
        while batch := self._next():
            try:
                results = self._function(batch.inputs(), **batch.options)
                self._queue.finish(batch, results)
            except BaseException as error:
                self._queue.fail(batch, as_failure(error))

    def _next(self) -> Batch | None:
        with self._changed:
            while True:
                batch_or_wait = self._queue.take()
                if isinstance(batch_or_wait, Batch):
                    return batch_or_wait
                if self._closed and batch_or_wait == math.inf:
                    return None
                self._changed.wait(min(batch_or_wait, threading.TIMEOUT_MAX))
