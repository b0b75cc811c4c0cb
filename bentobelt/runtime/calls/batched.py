"""The lane of a batched method."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from adaptive_batching import Batching, QueueFull
from adaptive_batching.batch import Batch, QueuedCall
from adaptive_batching.calls import BatchQueue, WrongResult, as_failure
from bentobelt.errors import BentobeltError, InvalidRequest, InvalidRow, Overloaded, Unavailable, WorkerLost
from bentobelt.runtime.calls.arguments import arguments_of
from bentobelt.runtime.calls.call import Call, wake
from bentobelt.runtime.calls.lanes import rest
from bentobelt.runtime.calls.loops import WorkLoop
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.telemetry.meters import Meter
from bentobelt.runtime.telemetry.tracing import batch_span

logger = logging.getLogger(__name__)

MAX_ROWS = 65536  # in one call


@dataclass(eq=False)
class Slot:
    """Runs one batch at a time."""

    thread: WorkLoop
    arrived: asyncio.Event = field(default_factory=asyncio.Event)  # set by each new call
    running: int = 0  # calls with a row in its batch
    task: asyncio.Task[None] = field(init=False)


class BatchedLane:
    """Each slot takes a batch when it is free and it is its turn, so the batch has all that came meanwhile."""

    def __init__(
        self, name: str, method: Method, instance: Any, slots: Sequence[WorkLoop], meter: Meter, max_waiting: int
    ) -> None:
        self._name = name
        self._method = method
        self._instance = instance
        self._meter = meter
        self._arguments = arguments_of(method)
        self._queue = BatchQueue(
            name, method.batch or Batching(), max_waiting, returns=self._arguments.result_annotation
        )
        self._takes_context = method.context_parameter is not None
        self._batch_key = method.batch_key or (object if self._takes_context else lambda: None)
        if self._takes_context and not method.batch_key:
            logger.warning("%s takes a bentoml.Context, which is one caller's, so its callers share no batches", name)
        self._batch_size = meter.batch_size
        self._last_batch_size = 0
        self._slots = [Slot(thread) for thread in slots]
        for slot in self._slots:
            slot.thread.post(self._start, slot)

    def submit(self, call: Call) -> None:
        try:
            rows, options = self._arguments.split(call.args, call.kwargs)
            table = self._queue.read(rows, self._arguments.rows_annotation)
            queued = QueuedCall(rows, table, options, origin=call, key=self._batch_key())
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
        future.add_done_callback(lambda _: self._deliver(queued, call))
        for slot in self._slots:
            slot.thread.post(slot.arrived.set)

    def status(self) -> dict[str, Any]:
        running = sum(slot.running for slot in self._slots)
        return {
            "running": running,
            "waiting": {"batch": self._queue.waiting},
            "batch_size": self._last_batch_size if running else 0,
        }

    def close(self) -> None:
        for slot in self._slots:
            slot.thread.post(self._stop, slot)

    def _start(self, slot: Slot) -> None:
        slot.task = slot.thread.spawn(self._run(slot))

    def _stop(self, slot: Slot) -> None:
        slot.task.cancel()
        slot.thread.pacing.rest(slot)

    def _deliver(self, queued: QueuedCall, call: Call) -> None:
        """A future would swallow what its callback raises, and leave the caller waiting."""
        future = queued.future
        if future.cancelled():
            return
        reader = None
        try:
            error = future.exception()
            if error is None:
                reader = call.put(self._arguments.from_rows(future.result()))
        except Exception as failure:
            error = failure
        if isinstance(error, WrongResult):
            error = BentobeltError(str(error))
        elif isinstance(error, InvalidRequest) and queued.failed_row is not None:
            error = InvalidRow(self._arguments.rows_name, queued.failed_row, str(error))
        wake([reader, call.end(error)])

    async def _run(self, slot: Slot) -> None:
        pacing = slot.thread.pacing
        while True:
            # The stepped lane steps on every second turn of the loop. So does this, or two batches would run between.
            await asyncio.sleep(0)
            await slot.thread.turn()
            slot.arrived.clear()
            batch_or_seconds = self._queue.take(pacing.batch_seconds(slot))
            if isinstance(batch_or_seconds, Batch):
                slot.running = len(batch_or_seconds.calls)
                await self._run_batch(batch_or_seconds)
                slot.running = 0
            else:
                pacing.rest(slot)
                await rest(slot.arrived, batch_or_seconds)

    async def _run_batch(self, batch: Batch) -> None:
        self._measure(batch)
        calls: list[Call] = [queued.origin for queued in batch.calls]
        around = self._method.around_batch
        try:
            with (
                batch_span(self._name, [call.trace for call in calls if call.trace], len(batch.rows)),
                around([call.context for call in calls]) if around else nullcontext(),
            ):
                if self._takes_context or around:
                    results = await asyncio.create_task(self._results(batch), context=calls[0].context.copy())
                else:
                    results = await self._results(batch)
            self._queue.finish(batch, self._arguments.to_rows(results))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():  # the thread is stopping
                raise
            self._queue.fail(batch, Unavailable("the call was cancelled inside the replica"))
        except WorkerLost as error:  # a second run could take the next worker with it
            self._queue.reject(batch, error)
        except BaseException as error:
            self._queue.fail(batch, as_failure(error))

    async def _results(self, batch: Batch) -> Any:
        bound = self._arguments.bind(self._instance, batch.inputs(), batch.options)
        try:
            results = self._method.function(*bound.args, **bound.kwargs)
        except StopIteration as error:  # which cannot leave a coroutine under its own name
            raise as_failure(error) from error
        return await results if self._method.is_async else results

    def _measure(self, batch: Batch) -> None:
        self._last_batch_size = len(batch.rows)
        self._batch_size.observe(len(batch.rows))
        for row in batch.rows:
            if row.place == 0:  # once for each call
                self._meter.began(row.arrived)
