"""The lane of a batched method."""

import asyncio
import inspect
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from adaptive_batching import Batching, QueueFull
from adaptive_batching.calls import Batch, BatchQueue, WrongResult
from adaptive_batching.rows import Columns, count
from bentobelt.errors import BentobeltError, InvalidRequest, Overloaded, Unavailable
from bentobelt.runtime.call import Call, wake
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.lanes import rest
from bentobelt.runtime.metrics import Meter
from bentobelt.runtime.runnable import Method

MAX_ROWS = 65536  # in one call


def _swap(rows: Any, axis: int) -> Any:
    """Between a legacy method's batch axis and the first."""
    return rows.swapaxes(0, axis) if axis else rows


class BatchedLane:
    """Each seat takes a batch when it is free and it is its turn, so the batch has all that came meanwhile."""

    def __init__(
        self, name: str, method: Method, instance: Any, seats: Sequence[DeviceThread], meter: Meter, max_waiting: int
    ) -> None:
        self._name, self._method, self._instance, self._meter = name, method, instance, meter
        self._signature = inspect.signature(method.function)
        self._queue = BatchQueue(name, method.batch or Batching(), max_waiting)
        self._seats = [(seat, asyncio.Event()) for seat in seats]
        self._running: dict[asyncio.Event, int] = dict.fromkeys((event for _, event in self._seats), 0)
        self._last_size = 0
        for seat, event in self._seats:
            seat.post(seat.spawn, self._run(seat, event))

    def submit(self, call: Call) -> None:
        bound = self._signature.bind(None, *call.args, **call.kwargs)
        bound.apply_defaults()
        _, (_, rows), *others = bound.arguments.items()
        options = dict(others)
        try:
            if axes := self._method.legacy_axes:
                rows = self._legacy_columns(_swap(rows, axes[0]), options, axes[0])
            if count(rows) > MAX_ROWS:
                raise TypeError(f"a call may have {MAX_ROWS} rows at most")
            future = self._queue.submit(rows, options)
        except QueueFull as error:
            raise Overloaded(f"{error} (max_waiting)") from None
        except TypeError as error:
            raise InvalidRequest(f"{self._name}: {error}") from None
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

    def _legacy_columns(self, rows: Any, options: dict[str, Any], axis: int) -> Columns:
        """BentoML batched all of a method's arguments. Lists and arrays move from `options` to here."""
        columns = Columns({list(self._signature.parameters)[1]: rows})
        for name, value in list(options.items()):
            if isinstance(value, list) or len(getattr(value, "shape", ())) > axis:
                columns[name] = _swap(options.pop(name), axis)
        return columns

    def _deliver(self, future: Future[Any], call: Call) -> None:
        if future.cancelled():
            return
        error, reader = future.exception(), None
        if error is None:
            result, axes = future.result(), self._method.legacy_axes
            if axes:
                result = (
                    tuple(_swap(each, axes[1]) for each in result.values())
                    if isinstance(result, Columns)
                    else _swap(result, axes[1])
                )
            reader = call.put(result)
        wake([reader, call.end(BentobeltError(str(error)) if isinstance(error, WrongResult) else error)])

    async def _run(self, seat: DeviceThread, arrived: asyncio.Event) -> None:
        while True:
            await seat.turn()
            arrived.clear()
            batch = self._queue.take()
            if not isinstance(batch, Batch):
                await rest(arrived, batch)
                continue
            self._running[arrived], self._last_size = len({row.call for row in batch.rows}), len(batch.rows)
            self._meter.batch_size.observe(len(batch.rows))
            for row in batch.rows:
                if row.place == 0:
                    self._meter.queue_time.observe(time.monotonic() - row.arrived)
            try:
                self._queue.finish(batch, await self._apply(batch.inputs(), batch.options))
            except Exception as error:
                self._queue.fail(batch, error)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                self._queue.fail(batch, Unavailable("the call was cancelled inside the replica"))
            self._running[arrived] = 0

    async def _apply(self, rows: Any, options: Mapping[str, Any]) -> Any:
        own, first, *_ = self._signature.parameters
        axes = self._method.legacy_axes
        given = {name: _swap(column, axes[0]) for name, column in rows.items()} if axes else {first: rows}
        bound = self._signature.bind_partial()
        bound.arguments.update({own: self._instance, **options, **given})
        results = self._method.function(*bound.args, **bound.kwargs)
        results = await results if self._method.is_async else results
        if axes and isinstance(results, tuple):
            return Columns({index: _swap(each, axes[1]) for index, each in enumerate(results)})
        return _swap(results, axes[1]) if axes else results
