"""A lane takes one method's calls into one replica. It holds their only queue."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import aclosing, closing, nullcontext
from typing import Any, Protocol

import anyio

from adaptive_batching.calls import as_failure
from bentobelt.errors import Overloaded, Unavailable
from bentobelt.runtime.call import Call, wake
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.meters import Meter


class Lane(Protocol):
    def submit(self, call: Call) -> None:
        """From any thread. Raises Overloaded if the queue is full."""

    def status(self) -> dict[str, Any]: ...


async def _perform(instance: Any, call: Call, thread: DeviceThread, put: Callable[[Any], None]) -> None:
    """Run a call to its end, or until it is cancelled. Plain code stops between items; async code at any await."""
    method = call.method
    if method.is_async and (task := asyncio.current_task()):
        call.on_cancel(lambda: thread.post(task.cancel))
    else:
        await thread.turn()
    if call.cancelled:
        return
    result = method.function(instance, *call.args, **call.kwargs)
    if not method.streams:
        put(await result if method.is_async else result)
    elif method.is_async:
        async with aclosing(result):
            async for item in result:
                put(item)
                await call.room()
                if not method.self_scheduled:
                    await thread.turn()
                if call.cancelled:
                    break
    else:
        with closing(result):
            for item in result:
                put(item)
                await call.room()
                await thread.turn()
                if call.cancelled:
                    break


async def _outcome(instance: Any, call: Call, thread: DeviceThread, put: Callable[[Any], None]) -> BaseException | None:
    try:
        with thread.pacing.stream() if call.method.streams else nullcontext():
            await _perform(instance, call, thread, put)
    except asyncio.CancelledError:
        return None if call.cancelled else Unavailable("the call was cancelled inside the replica")
    except BaseException as error:
        return as_failure(error)
    return None


class LimitedLane:
    """As many calls at once as there are seats. A seat is free when its work ends, not when its caller leaves."""

    def __init__(self, name: str, instance: Any, seats: Sequence[DeviceThread], meter: Meter, max_waiting: int) -> None:
        self._name, self._instance, self._meter, self._max_waiting = name, instance, meter, max_waiting
        self._lock = threading.Lock()
        self._seats, self._free = len(seats), list(seats)
        self._waiting: OrderedDict[Call, None] = OrderedDict()

    def submit(self, call: Call) -> None:
        call.on_cancel(lambda: self._withdraw(call))
        with self._lock:
            if not self._free:
                if len(self._waiting) >= self._max_waiting:
                    raise Overloaded(
                        f"the queue of {self._name} is full: {self._max_waiting} calls are waiting (max_waiting)"
                    )
                self._waiting[call] = None
                return
            seat = self._free.pop()
        seat.post(self._start, call, seat)

    def status(self) -> dict[str, Any]:
        return {"running": self._seats - len(self._free), "waiting": {"slots": len(self._waiting)}}

    def _withdraw(self, call: Call) -> None:
        with self._lock:
            self._waiting.pop(call, None)

    def _start(self, call: Call, seat: DeviceThread) -> None:
        seat.spawn(self._serve(call, seat), call.context)

    async def _serve(self, call: Call, seat: DeviceThread) -> None:
        last = call.created

        def put(item: Any) -> None:
            nonlocal last
            reader, now = call.put(item), time.monotonic()
            if call.method.streams:
                (self._meter.first_item if last == call.created else self._meter.gap).observe(now - last)
            last = now
            wake([reader])

        self._meter.queue_time.observe(time.monotonic() - call.created)
        error = await _outcome(self._instance, call, seat, put)
        with self._lock:
            if self._waiting:
                seat.post(self._start, self._waiting.popitem(last=False)[0], seat)
            else:
                self._free.append(seat)
        wake([call.end(error)])


async def rest(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set or the time, which may be infinite, is up."""
    with anyio.move_on_after(seconds):
        await event.wait()
    event.clear()


class SteppedLane:
    """Shared by a replica's self-scheduled methods. Calls start at once, and `step` takes turns with other work."""

    def __init__(self, instance: Any, thread: DeviceThread, on_failure: Callable[[Exception], None]) -> None:
        self._instance, self._thread, self._on_failure = instance, thread, on_failure
        self._stirred = asyncio.Event()
        thread.post(lambda: thread.spawn(self._run()))

    def submit(self, call: Call) -> None:
        self._thread.post(lambda: self._thread.spawn(self._serve(call), call.context))

    def status(self) -> dict[str, Any]:
        return {"running": 0, "waiting": {}, **self._instance.status()}

    def stir(self) -> None:
        """From the replica's thread."""
        self._stirred.set()

    async def _serve(self, call: Call) -> None:
        thread = self._thread
        self._stirred.set()
        error = await _outcome(self._instance, call, thread, lambda item: thread.wake_soon(call.put(item)))
        thread.wake_soon(call.end(error))
        self._stirred.set()

    async def _run(self) -> None:
        try:
            while True:
                await asyncio.sleep(0)  # a call that came or was cancelled during the last step needs two turns to act
                await self._thread.turn()
                self._stirred.clear()
                if seconds := self._instance.step():
                    await rest(self._stirred, seconds)
        except (Exception, SystemExit) as error:
            self._on_failure(as_failure(error))
