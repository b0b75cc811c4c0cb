"""A lane takes one method's calls into one replica. It holds their only queue, unless they schedule themselves.

A slot is room for one call, or one batch, in progress. A method has `concurrency` of them, each on a thread.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, closing, nullcontext
from typing import Any, Protocol

import anyio

from adaptive_batching.calls import as_failure
from bentobelt.errors import Overloaded, Unavailable
from bentobelt.runtime.calls.call import Call, wake
from bentobelt.runtime.calls.loops import WorkLoop
from bentobelt.runtime.telemetry.meters import Meter

Put = Callable[[Any], None]  # hands an item to the caller


class Lane(Protocol):
    def submit(self, call: Call) -> None:
        """From any thread. Raises Overloaded if the queue is full."""

    def status(self) -> dict[str, Any]: ...

    def close(self) -> None:
        """From any thread. Its thread may go on, with the lanes of other models."""


async def _perform(instance: Any, call: Call, thread: WorkLoop, put: Put) -> None:
    """Run a call to its end, or until it is cancelled. Plain code stops between items; async code at any await."""
    method = call.method
    task = asyncio.current_task()
    if method.is_async and task:
        call.on_cancel(lambda: thread.post(task.cancel))
    else:
        await thread.turn()
    if call.cancelled:
        return
    result = method.function(instance, *call.args, **call.kwargs)
    if method.streams and method.is_async:
        await _put_async_items(result, call, thread, put)
    elif method.streams:
        await _put_items(result, call, thread, put)
    elif method.is_async:
        put(await result)
    else:
        put(result)


async def _put_items(items: Generator[Any, None, None], call: Call, thread: WorkLoop, put: Put) -> None:
    with closing(items):
        for item in items:
            put(item)
            await call.room()
            await thread.turn()
            if call.cancelled:
                break


async def _put_async_items(items: AsyncGenerator[Any, None], call: Call, thread: WorkLoop, put: Put) -> None:
    async with aclosing(items):
        async for item in items:
            put(item)
            await call.room()
            if not call.method.self_scheduled:
                await thread.turn()
            if call.cancelled:
                break


async def _outcome(instance: Any, call: Call, thread: WorkLoop, put: Put) -> BaseException | None:
    """Perform the call, and return the error for its caller, if there is one."""
    try:
        with thread.pacing.stream() if call.method.streams else nullcontext():
            await _perform(instance, call, thread, put)
    except asyncio.CancelledError:
        if not call.cancelled:
            return Unavailable("the call was cancelled inside the replica")
    except BaseException as error:
        return as_failure(error)
    return None


def queue_full(name: str, max_waiting: int) -> Overloaded:
    return Overloaded(f"the queue of {name} is full: {max_waiting} calls are waiting (max_waiting)")


class LimitedLane:
    """As many calls at once as there are slots. A slot is free when its work ends, not when its caller leaves."""

    def __init__(self, name: str, instance: Any, slots: Sequence[WorkLoop], meter: Meter, max_waiting: int) -> None:
        self._name = name
        self._instance = instance
        self._meter = meter
        self._max_waiting = max_waiting
        self._slot_count = len(slots)
        self._lock = threading.Lock()
        self._free_slots = list(slots)
        self._waiting: OrderedDict[Call, None] = OrderedDict()  # a queue that a call can leave from anywhere

    def submit(self, call: Call) -> None:
        call.on_cancel(lambda: self._withdraw(call))
        with self._lock:
            if not self._free_slots:
                if len(self._waiting) >= self._max_waiting:
                    raise queue_full(self._name, self._max_waiting)
                self._waiting[call] = None
                return
            slot = self._free_slots.pop()
        slot.post(self._start, call, slot)

    def status(self) -> dict[str, Any]:
        return {"running": self._slot_count - len(self._free_slots), "waiting": {"slots": len(self._waiting)}}

    def close(self) -> None:
        """It has tasks only while it has calls."""

    def _withdraw(self, call: Call) -> None:
        with self._lock:
            self._waiting.pop(call, None)

    def _start(self, call: Call, slot: WorkLoop) -> None:
        slot.spawn(self._serve(call, slot), call.context)

    async def _serve(self, call: Call, slot: WorkLoop) -> None:
        time_item = self._meter.item_timer(call.created) if call.method.streams else None

        def put(item: Any) -> None:
            reader = call.put(item)
            if time_item:
                time_item()
            wake([reader])

        self._meter.began(call.created)
        if call.trace:
            call.trace.begin()
        error = await _outcome(self._instance, call, slot, put)
        self._pass_on(slot)
        wake([call.end(error)])

    def _pass_on(self, slot: WorkLoop) -> None:
        """To the call that has waited longest, if any waits."""
        with self._lock:
            if self._waiting:
                call, _ = self._waiting.popitem(last=False)
                slot.post(self._start, call, slot)
            else:
                self._free_slots.append(slot)


async def rest(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set or the time, which may be infinite, is up."""
    with anyio.move_on_after(seconds):
        await event.wait()
    event.clear()


class SteppedLane:
    """Shared by a replica's self-scheduled methods. Calls start at once, and `step` takes turns with other work."""

    def __init__(self, instance: Any, thread: WorkLoop, on_failure: Callable[[Exception], None]) -> None:
        self._instance = instance
        self._thread = thread
        self._on_failure = on_failure
        self._woken = asyncio.Event()
        self._streams = 0
        self._task: asyncio.Task[None]
        thread.post(self._start)

    def submit(self, call: Call) -> None:
        self._thread.post(lambda: self._thread.spawn(self._serve(call), call.context))

    def status(self) -> dict[str, Any]:
        return {"running": 0, "waiting": {}, **self._instance.status()}

    def close(self) -> None:
        self._thread.post(lambda: self._task.cancel())

    def wake(self) -> None:
        """From the replica's thread."""
        self._woken.set()

    def _start(self) -> None:
        self._task = self._thread.spawn(self._run())

    async def _serve(self, call: Call) -> None:
        def put(item: Any) -> None:
            if call.trace:
                call.trace.begin(waited_seconds=0)  # unless the method has said how long
            self._thread.wake_soon(call.put(item))

        self._woken.set()
        self._streams += call.method.streams
        error = await _outcome(self._instance, call, self._thread, put)
        self._streams -= call.method.streams
        self._thread.wake_soon(call.end(error))
        self._woken.set()

    async def _run(self) -> None:
        pacing = self._thread.pacing
        try:
            while True:
                # A call that came or was cancelled during the last step must act before the next. In one turn of the
                # loop its task is made or cancelled, and in a second that task runs.
                await asyncio.sleep(0)
                await self._thread.turn()
                self._woken.clear()
                self._instance._step_seconds = pacing.step_seconds(self, self._streams)
                rest_seconds = self._instance.step()
                if rest_seconds:
                    pacing.rest(self)
                    await rest(self._woken, rest_seconds)
        except (Exception, SystemExit) as error:
            self._on_failure(as_failure(error))
        finally:
            pacing.rest(self)
