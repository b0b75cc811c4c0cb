"""The lane of a batched method."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from adaptive_batching import Batching, QueueFull
from adaptive_batching import batch as batches
from adaptive_batching.batch import Batch
from adaptive_batching.calls import BatchQueue, WrongResult, as_failure
from bentobelt.errors import BentobeltError, InvalidRequest, Overloaded, Unavailable
from bentobelt.runtime.arguments import Arguments, LegacyArguments
from bentobelt.runtime.call import Call, wake
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.lanes import rest
from bentobelt.runtime.meters import Meter
from bentobelt.runtime.runnable import Method

MAX_ROWS = 65536  # in one call


class BatchedLane:
    """Each seat takes a batch when it is free and it is its turn, so the batch has all that came meanwhile."""

    def __init__(
        self, name: str, method: Method, instance: Any, seats: Sequence[DeviceThread], meter: Meter, max_waiting: int
    ) -> None:
        self._name, self._method, self._instance, self._meter = name, method, instance, meter
        self._arguments = LegacyArguments(method, method.legacy_axes) if method.legacy_axes else Arguments(method)
        self._queue = BatchQueue(
            name, method.batch or Batching(), max_waiting, returns=self._arguments.result_annotation
        )
        self._seats = [(seat, asyncio.Event()) for seat in seats]
        self._running: dict[asyncio.Event, int] = dict.fromkeys((event for _, event in self._seats), 0)
        self._last_size = 0
        for seat, event in self._seats:
            seat.post(seat.spawn, self._run(seat, event))

    def submit(self, call: Call) -> None:
        try:
            rows, options = self._arguments.split(call.args, call.kwargs)
            queued = batches.Call(rows, self._queue.read(rows, self._arguments.rows_annotation), options)
            if queued.count > MAX_ROWS:
                raise TypeError(f"a call may have {MAX_ROWS} rows at most")
            future = self._queue.enqueue(queued)
        except QueueFull as error:
            raise Overloaded(f"{error} (max_waiting)") from None
        except WrongResult as error:
            raise BentobeltError(str(error)) from None
        except TypeError as error:
            raise InvalidRequest(f"{self._name}: {error}") from None
        call.load = queued.count
        call.on_cancel(future.cancel)
        future.add_done_callback(lambda _: self._deliver(future, call))
        for seat, event in self._seats:
            seat.post(event.set)

    def status(self) -> dict[str, Any]:
        running = sum(self._running.values())
        return {
            "running": running,
            "waiting": {"batch": self._queue.waiting},
            "batch_size": running and self._last_size,
        }

    def _deliver(self, future: Future[Any], call: Call) -> None:
        """A future would swallow what its callback raises, and leave the caller waiting."""
        if future.cancelled():
            return
        try:
            error = future.exception()
            reader = call.put(self._arguments.from_rows(future.result())) if error is None else None
        except Exception as failure:
            error, reader = failure, None
        wake([reader, call.end(BentobeltError(str(error)) if isinstance(error, WrongResult) else error)])

    async def _run(self, seat: DeviceThread, arrived: asyncio.Event) -> None:
        while True:
            await asyncio.sleep(0)  # two turns, as a step takes, so that one batch runs between two steps
            await seat.turn()
            arrived.clear()
            batch = self._queue.take(seat.pacing.batch_seconds(arrived))
            if isinstance(batch, Batch):
                await self._run_batch(batch, arrived)
            else:
                seat.pacing.rest(arrived)
                await rest(arrived, batch)

    async def _run_batch(self, batch: Batch, arrived: asyncio.Event) -> None:
        self._running[arrived] = len(batch.calls)
        self._last_size = len(batch.rows)
        self._meter.batch_size.observe(len(batch.rows))
        for row in batch.rows:
            if row.place == 0:
                self._meter.queue_time.observe(time.monotonic() - row.arrived)
        try:
            bound = self._arguments.bind(self._instance, batch.inputs(), batch.options)
            results = self._method.function(*bound.args, **bound.kwargs)
            if self._method.is_async:
                results = await results
            self._queue.finish(batch, self._arguments.to_rows(results))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._queue.fail(batch, Unavailable("the call was cancelled inside the replica"))
        except BaseException as error:
            self._queue.fail(batch, as_failure(error))
        self._running[arrived] = 0
