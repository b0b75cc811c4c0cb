"""One instance of a Runnable, with its lanes, its threads and its health."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bentobelt.errors import Unavailable
from bentobelt.runtime.calls import caller
from bentobelt.runtime.calls.batched import BatchedLane
from bentobelt.runtime.calls.call import Call
from bentobelt.runtime.calls.charge import counts_tokens
from bentobelt.runtime.calls.lanes import Lane, LimitedLane, SteppedLane
from bentobelt.runtime.calls.loops import WorkLoop
from bentobelt.runtime.declaration import Method, run_hooks
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.runtime.telemetry.meters import Meter
from bentobelt.serving.bentoml.dependencies import Relayed
from bentobelt.serving.bentoml.marks import dependency_names, hook_names
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)

SETTLING_SECONDS = 1


class Replica:
    """`trouble` says why it takes no calls, and is None while it does."""

    def __init__(
        self,
        spec: RunnerSpec,
        index: int,
        methods: Mapping[str, Method],
        thread: DeviceThread,
        settings: Settings,
        memory_budget: int | None,
    ) -> None:
        """`memory_budget` is the bytes that it may take."""
        if spec.adopted:
            instance = spec.adopted[index]
        else:
            instance = thread.build(lambda: _construct(spec, thread, settings, memory_budget))
        self.device = str(thread.device) if thread.device else None
        self.instance: Any = instance  # None once it is closed
        self.trouble: str | None = None
        self.lanes: dict[str, Lane] = {}
        self._spec = spec
        self._name = spec.name
        self._drain_seconds = settings.drain_s
        self._threads: dict[str, frozenset[WorkLoop]] = {}  # by method
        self._thread = thread
        self._own_threads: list[DeviceThread] = []  # of a thread-safe Runnable
        self._stepped: SteppedLane | None = None
        self._calls: set[Call] = set()  # whose callers are still there
        self._broken = False  # for good
        for name, method in methods.items():
            meter = Meter(self._name, method_of(name), is_timed=not spec.is_in_worker)
            if counts_tokens(name, method, is_adopted=bool(spec.adopted)):
                meter.prompt_tokens.inc(0)
            self.lanes[name] = self._open_lane(name, methods, meter, settings.max_waiting)

    @property
    def load(self) -> int:
        """Its calls, with each row or sequence counted as one."""
        return sum(call.load for call in list(self._calls))

    @property
    def is_ready(self) -> bool:
        return not self.trouble

    def submit(self, method_name: str, call: Call) -> None:
        """The caller must `forget` the call in the end, even if this raises."""
        lanes = self.lanes  # which `close` may replace at any moment
        self._calls.add(call)
        if self.trouble:  # it came just now, and may have missed this call
            raise Unavailable(f"a replica of {self._name} is unavailable: {self.trouble}")
        lanes[method_name].submit(call)

    def forget(self, call: Call) -> None:
        self._calls.discard(call)

    def run(self, function: Callable[[Any], None]) -> None:
        """Call it with the instance, on its thread, and wait."""
        if self.trouble:
            raise Unavailable(f"a replica of {self._name} is unavailable: {self.trouble}")
        self._thread.build(lambda: function(self.instance))

    def wait_until_quiet(self, seconds: float) -> None:
        for thread in (self._thread, *self._own_threads):
            thread.settle(seconds)

    def threads_of(self, method_name: str) -> frozenset[WorkLoop]:
        """Those that could run a call of this method."""
        return self._threads.get(method_name, frozenset())

    def would_wait_for_itself(self, method_name: str) -> bool:
        """Whether the calling thread is one that a call of this method could need."""
        if shared := self._spec.shared_threads:
            return bool(self._spec.methods[method_name].shares_threads) and shared.would_wait_for_itself
        return any(isinstance(slot, DeviceThread) and slot.is_current for slot in self.threads_of(method_name))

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
        elif max(each.silence(now) for each in (*threads, self._spec.shared_threads) if each) > stuck_seconds:
            self._give_up(f"its thread has been stuck for over {stuck_seconds:g} s (stuck_s)")
        else:
            self.trouble = None

    def close(self) -> None:
        was_well = not self.trouble
        self._broken = True
        self.trouble = "it was closed"  # first, so that giving up logs no error
        self._give_up(self.trouble)
        self._run_shutdown_hooks()
        for lane in self.lanes.values():
            lane.close()
        if self.instance is not None and not self._spec.adopted:
            self._thread.post(self.instance._release)
        if was_well:
            self._thread.settle(SETTLING_SECONDS)
        for thread in self._own_threads:
            thread.stop()
        # A stream that its caller never closed still refers to this replica, and must not keep the model.
        self.lanes = {}
        self._stepped = None
        if self.instance is not None:
            vars(self.instance).pop("wake", None)
        self.instance = None

    def _open_lane(self, name: str, methods: Mapping[str, Method], meter: Meter, max_waiting: int) -> Lane:
        method = methods[name]
        slots = self._slots_of(method, methods)
        self._threads[name] = frozenset(slots)
        full_name = f"{self._name}.{name}"
        if method.self_scheduled:
            return self._stepped_lane(self.instance)
        if method.batch:
            return BatchedLane(full_name, method, self.instance, slots, meter, max_waiting)
        return LimitedLane(full_name, self.instance, slots, meter, max_waiting)

    def _slots_of(self, method: Method, methods: Mapping[str, Method]) -> Sequence[WorkLoop]:
        """The device's thread for each, but for the plain methods of a thread-safe class, which get their own."""
        thread = self._thread
        if self._spec.adopted:  # whose methods are all async
            return [thread.server or thread] * method.concurrency
        if method.is_async or not self._spec.thread_safe:
            return [thread] * method.concurrency
        cores = max(1, thread.threads // sum(each.concurrency for each in methods.values() if not each.is_async))
        own = [DeviceThread(thread.device, cores, server=thread.server) for _ in range(method.concurrency)]
        self._own_threads += own
        return own

    def _run_shutdown_hooks(self) -> None:
        instance = self.instance
        if instance is None or self._spec.adopted or not hook_names(type(instance), "shutdown"):
            return
        try:
            self._thread.submit(lambda: run_hooks(instance, "shutdown")).result(self._drain_seconds)
        except BaseException:  # as the hook has raised it
            logger.exception("A shutdown hook of %s has failed, or has not ended within drain_s", self._name)

    def _stepped_lane(self, instance: Runnable) -> SteppedLane:
        if self._stepped is None:
            self._stepped = SteppedLane(instance, self._thread, self._break)
            vars(instance)["wake"] = self._stepped.wake
        return self._stepped

    def _break(self, error: Exception) -> None:
        logger.error("The step of %s has failed", self._name, exc_info=error)
        self._broken = True
        self._give_up("its step has failed")

    def _give_up(self, trouble: str) -> None:
        if not self.trouble:
            logger.error("A replica of %s on %s takes no more calls: %s", self._name, self._thread.name, trouble)
        self.trouble = trouble
        for call in list(self._calls):
            call.cancel(Unavailable(f"a replica of {self._name} is unavailable: {trouble}"))


async def _construct(spec: RunnerSpec, thread: DeviceThread, settings: Settings, memory_budget: int | None) -> Runnable:
    """In two halves, so that the Runnable's `__init__` finds these attributes set."""
    runnable: type[Runnable] = spec.runnable
    instance = runnable.__new__(runnable)
    vars(instance).update(device=thread.device, threads=thread.threads, settings=settings, name=spec.name)
    vars(instance).update(_memory_budget=memory_budget, _is_reload=spec.is_reload)
    built = threading.Event()
    caller.built.set(built)
    if thread.server:
        for name in dependency_names(runnable):
            vars(instance)[name] = Relayed(getattr(instance, name), thread.server.loop)
    type(instance).__init__(instance, **spec.init)
    await run_hooks(instance, "startup")
    built.set()
    return instance


def method_of(lane: str) -> str:
    """A method can have further lanes, as `report/task`."""
    return lane.partition("/")[0]
