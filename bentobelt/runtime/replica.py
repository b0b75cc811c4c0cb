"""One instance of a Runnable, with its lanes, its threads and its health."""

import logging
from collections.abc import Mapping
from typing import Any

from bentobelt.errors import Unavailable
from bentobelt.runtime.batched import BatchedLane
from bentobelt.runtime.call import Call
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.lanes import Lane, LimitedLane, SteppedLane
from bentobelt.runtime.meters import Meter
from bentobelt.runtime.runnable import Method, Runnable
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


class Replica:
    """`trouble` says why it takes no calls, and is None while it does."""

    def __init__(
        self, spec: RunnerSpec, methods: Mapping[str, Method], thread: DeviceThread, settings: Settings
    ) -> None:
        instance = thread.build(lambda: _construct(spec, thread, settings))
        self.instance: Runnable | None = instance
        self.trouble: str | None = None
        self.lanes: dict[str, Lane] = {}
        self._name = spec.name
        self._thread = thread
        self._own_threads: list[DeviceThread] = []  # of a thread-safe Runnable
        self._stepped: SteppedLane | None = None
        self._calls: set[Call] = set()  # whose callers are still there
        self._broken = False  # for good
        self._open_lanes(instance, methods, settings.max_waiting)

    @property
    def load(self) -> int:
        """Its calls, with each row or sequence counted as one."""
        return sum(call.load for call in list(self._calls))

    def submit(self, method_name: str, call: Call) -> None:
        """The caller must `forget` the call in the end, even if this raises."""
        lanes = self.lanes  # which `close` may replace at any moment
        self._calls.add(call)
        if self.trouble:  # it came just now, and may have missed this call
            raise Unavailable(f"a replica of {self._name} is unavailable: {self.trouble}")
        lanes[method_name].submit(call)

    def forget(self, call: Call) -> None:
        self._calls.discard(call)

    def status(self) -> list[dict[str, Any]]:
        """A row for each lane. The one that self-scheduled methods share goes by the name `step`."""
        lanes = {}
        for method_name, lane in self.lanes.items():
            name = "step" if lane is self._stepped else method_name
            lanes[name] = lane
        return [{"method": name, "healthy": not self.trouble, **lane.status()} for name, lane in lanes.items()]

    def examine(self, now: float, stuck_seconds: float) -> None:
        """A stuck replica takes calls again if its thread comes back. A dead one stays dead."""
        threads = [self._thread, *self._own_threads]
        if self._broken or not all(thread.alive for thread in threads):
            self._give_up(self.trouble or "its thread has died")
        elif max(thread.silence(now) for thread in threads) > stuck_seconds:
            self._give_up(f"its thread has been stuck for over {stuck_seconds:g} s (stuck_s)")
        else:
            self.trouble = None

    def close(self) -> None:
        self._broken = True
        self.trouble = "it was closed"  # first, so that giving up logs no error
        self._give_up(self.trouble)
        for thread in self._own_threads:
            thread.stop()
        # A stream that its caller never closed still refers to this replica, and must not keep the model.
        self.lanes = {}
        self._stepped = None
        if self.instance is not None:
            vars(self.instance).pop("stir", None)
        self.instance = None

    def _open_lanes(self, instance: Runnable, methods: Mapping[str, Method], max_waiting: int) -> None:
        slots = self._slots(methods, type(instance).thread_safe)
        for name, method in methods.items():
            meter = Meter(self._name, name)
            full_name = f"{self._name}.{name}"
            if method.self_scheduled:
                self.lanes[name] = self._stepped_lane(instance)
            elif method.batch:
                self.lanes[name] = BatchedLane(full_name, method, instance, slots[name], meter, max_waiting)
            else:
                self.lanes[name] = LimitedLane(full_name, instance, slots[name], meter, max_waiting)

    def _slots(self, methods: Mapping[str, Method], thread_safe: bool) -> dict[str, list[DeviceThread]]:
        """The thread of each slot of each method.

        It is the device's, but for the plain methods of a thread-safe Runnable, whose slots divide its cores.
        """
        slots = {name: [self._thread] * method.concurrency for name, method in methods.items()}
        if not thread_safe:
            return slots
        plain = {name: method.concurrency for name, method in methods.items() if not method.is_async}
        for name, concurrency in plain.items():
            cores_each = max(1, self._thread.threads // sum(plain.values()))
            slots[name] = [DeviceThread(self._thread.device, cores_each) for _ in range(concurrency)]
            self._own_threads += slots[name]
        return slots

    def _stepped_lane(self, instance: Runnable) -> SteppedLane:
        if self._stepped is None:
            self._stepped = SteppedLane(instance, self._thread, self._break)
            vars(instance)["stir"] = self._stepped.stir
        return self._stepped

    def _break(self, error: Exception) -> None:
        logger.error("The step of %s has failed", self._name, exc_info=error)
        self._broken = True
        self._give_up("its step has failed")

    def _give_up(self, trouble: str) -> None:
        if not self.trouble:
            logger.error("A replica of %s on %s takes no more calls: %s", self._name, self._thread.device, trouble)
        self.trouble = trouble
        for call in list(self._calls):
            call.cancel(Unavailable(f"a replica of {self._name} is unavailable: {trouble}"))


def _construct(spec: RunnerSpec, thread: DeviceThread, settings: Settings) -> Runnable:
    """In two halves, so that the Runnable's `__init__` finds these attributes set."""
    instance = spec.runnable.__new__(spec.runnable)
    vars(instance).update(device=thread.device, threads=thread.threads, settings=settings, name=spec.name)
    type(instance).__init__(instance, **spec.init)
    return instance
