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
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


class Replica:
    def __init__(
        self,
        name: str,
        runnable: type[Runnable],
        init: Mapping[str, Any],
        methods: Mapping[str, Method],
        thread: DeviceThread,
        settings: Settings,
    ) -> None:
        def construct() -> Runnable:
            instance = runnable.__new__(runnable)
            vars(instance).update(device=thread.device, threads=thread.threads, settings=settings, name=name)
            type(instance).__init__(instance, **init)
            return instance

        self.instance: Runnable | None = thread.build(construct)
        instance = self.instance
        self.calls: set[Call] = set()  # whose callers are still there
        self.trouble: str | None = None
        self.lanes: dict[str, Lane] = {}
        self._name, self._thread, self._broken = name, thread, False
        self._own_threads: list[DeviceThread] = []
        self._stepped: SteppedLane | None = None
        threaded = {key for key, method in methods.items() if runnable.thread_safe and not method.is_async}
        share = max(1, thread.threads // max(1, sum(methods[key].concurrency for key in threaded)))
        for key, method in methods.items():
            seats, meter = [thread] * method.concurrency, Meter(name, key)
            if key in threaded:
                seats = [DeviceThread(thread.device, share) for _ in seats]
                self._own_threads += seats
            if method.self_scheduled:
                self.lanes[key] = self._stepped = self._stepped or SteppedLane(instance, thread, self._break)
                vars(instance)["stir"] = self._stepped.stir
            elif method.batch:
                self.lanes[key] = BatchedLane(f"{name}.{key}", method, instance, seats, meter, settings.max_waiting)
            else:
                self.lanes[key] = LimitedLane(f"{name}.{key}", instance, seats, meter, settings.max_waiting)

    @property
    def load(self) -> int:
        """Its calls, with each row or sequence counted as one."""
        return sum(call.load for call in list(self.calls))

    def submit(self, method: str, call: Call) -> None:
        lanes = self.lanes
        self.calls.add(call)
        if self.trouble:  # it came just now, and may have missed this call
            raise Unavailable(f"a replica of {self._name} is unavailable: {self.trouble}")
        lanes[method].submit(call)

    def status(self) -> list[dict[str, Any]]:
        """A row for each lane. The one that self-scheduled methods share goes by the name `step`."""
        lanes = {"step" if lane is self._stepped else key: lane for key, lane in self.lanes.items()}
        return [{"method": key, "healthy": not self.trouble, **lane.status()} for key, lane in lanes.items()]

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
        self._broken, self.trouble = True, "it was closed"
        self._give_up(self.trouble)
        for thread in self._own_threads:
            thread.stop()
        # A stream that its caller never closed still refers to this replica, and must not keep the model.
        self.lanes = {}
        self._stepped = None
        self.instance = None

    def _break(self, error: Exception) -> None:
        logger.error("The step of %s has failed", self._name, exc_info=error)
        self._broken = True
        self._give_up("its step has failed")

    def _give_up(self, trouble: str) -> None:
        if not self.trouble:
            logger.error("A replica of %s on %s takes no more calls: %s", self._name, self._thread.device, trouble)
        self.trouble = trouble
        for call in list(self.calls):
            call.cancel(Unavailable(f"a replica of {self._name} is unavailable: {trouble}"))
