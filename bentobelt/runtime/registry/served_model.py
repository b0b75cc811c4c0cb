"""One model under its name, whose versions come and go, and the callers that wait for one."""

import asyncio
import copy
import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import Self

from bentobelt.errors import BentobeltError, Overloaded, Unavailable, UnknownModel
from bentobelt.runtime.calls import caller
from bentobelt.runtime.replicas.pool import ReplicaPool
from bentobelt.runtime.replicas.replica import Replica
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.runtime.telemetry.usage import Usage
from bentobelt.settings import Settings

RETRY_SECONDS = 5  # after a load has failed, callers get its error for this long


class Lease:
    """Keeps one version of a model loaded, from when it has a `pool` to the end of its `with`."""

    def __init__(self, served: "ServedModel", request: Hashable | None) -> None:
        self.request = request or object()
        self.pool: ReplicaPool | None = None
        self.pending: Future[ReplicaPool] | None = None  # if it has had to wait
        self._served = served

    def wait(self) -> ReplicaPool:
        return self.pending.result() if self.pending else self._pool()

    async def async_wait(self) -> ReplicaPool:
        return await asyncio.wrap_future(self.pending) if self.pending else self._pool()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._served.end(self)

    def _pool(self) -> ReplicaPool:
        assert self.pool is not None
        return self.pool


class ServedModel:
    """Callers take leases from any thread. Only its group, or that group's registry, changes its versions."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.spec = spec
        self.pool: ReplicaPool | None = None  # that takes new calls
        self.retired: list[ReplicaPool] = []  # whose last calls still run
        self.requests = 0  # that it has served over HTTP
        self.source: Mapping[str, str | None] = {}  # the checkpoint of its latest version
        self.is_loading = False
        self.is_removed = False
        self.failure: str | None = None  # of the latest load
        self.last_used = 0.0
        self.clock: Callable[[], float] = time.monotonic
        self.group_settings: Settings | None = None
        self.wake_registry: Callable[[], None] | None = None  # None unless models can be loaded now
        self._lock = threading.RLock()  # the collector can end a lease at any moment, by closing a stream
        self._waiting: dict[Lease, float] = {}  # with when each came
        self._failed_at = -math.inf

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def settings(self) -> Settings:
        return self.spec.settings_within(self.group_settings or Settings())

    @property
    def is_on_demand(self) -> bool:
        return self.settings.on_demand and self.spec.adopted is None

    @property
    def adapter_names(self) -> list[str]:
        is_runnable = self.spec.adopted is None
        return list(self.settings.adapters) if is_runnable and self.spec.runnable._takes_adapters else []

    @property
    def adapter_states(self) -> dict[str, dict[str, str | None]]:
        """By name. Until its model is loaded, only the location of each is known."""
        instance = next((each.instance for each in self.replicas), None)
        loaded = instance._adapter_states() if instance and self.adapter_names else {}
        unknown = dict.fromkeys(("commit", "digest", "error"))
        locations = self.settings.adapters
        return {name: {"location": locations[name], **unknown, **loaded.get(name, {})} for name in self.adapter_names}

    @property
    def replicas(self) -> list[Replica]:
        pool = self.pool
        return pool.replicas if pool else []

    @property
    def pools(self) -> list[ReplicaPool]:
        pool = self.pool
        return [pool, *self.retired] if pool else self.retired

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def wanted_since(self) -> float | None:
        with self._lock:
            return next(iter(self._waiting.values()), None)

    def lease(self, is_counted: bool = True) -> Lease:
        """All the calls that one request has under way go to the same version."""
        usage = caller.usage.get() if is_counted else None
        if usage:
            usage.tally(self.name)
        lease = Lease(self, usage)
        with self._lock:
            pool = next((each for each in self.retired if lease.request in each.leases), self.pool)
            if pool:
                self._assign(lease, pool)
            else:
                self._enqueue(lease)
        return lease

    def end(self, lease: Lease) -> None:
        with self._lock:
            self._waiting.pop(lease, None)
            pool = lease.pool
            if pool is None:
                return
            lease.pool = None
            pool.leases[lease.request] -= 1
            if not pool.leases[lease.request]:
                del pool.leases[lease.request]
                self.requests += isinstance(lease.request, Usage)
            self.last_used = self.clock()
            if pool is not self.pool and not pool.leases and self.wake_registry:
                self.wake_registry()

    def open(self, pool: ReplicaPool) -> None:
        """New calls go to this version, and so do those that wait."""
        with self._lock:
            self.retire()
            self.pool = pool
            self.source = pool.source
            self.failure = None
            self.is_removed = False
            self.last_used = self.clock()
            for lease, pending in self._take_waiting():
                self._assign(lease, pool)
                pending.set_result(pool)

    def retire(self) -> None:
        """New calls wait for the next version."""
        with self._lock:
            if self.pool:
                self.retired = [*self.retired, self.pool]
                self.pool = None

    def take_drained(self) -> list[ReplicaPool]:
        """The retired versions that nobody uses any more, to be closed."""
        with self._lock:
            drained = [pool for pool in self.retired if not pool.leases]
            self.retired = [pool for pool in self.retired if pool not in drained]
            return drained

    def fail(self, reason: str) -> None:
        with self._lock:
            self.failure = reason
            self._failed_at = self.clock()
            self._refuse_waiting(Unavailable(reason))

    def remove(self) -> None:
        with self._lock:
            self.is_removed = True
            self.retire()
            self._refuse_waiting(self._removed())

    def stop(self) -> list[ReplicaPool]:
        """Returns all its versions, to be closed."""
        with self._lock:
            self.wake_registry = None
            self._refuse_waiting(self._not_running())
            pools = self.pools
            self.pool = None
            self.retired = []
            return pools

    def _assign(self, lease: Lease, pool: ReplicaPool) -> None:
        lease.pool = pool
        pool.leases[lease.request] += 1

    def _enqueue(self, lease: Lease) -> None:
        if self.is_removed:
            raise self._removed()
        if self.wake_registry is None:
            raise self._not_running()
        built = caller.built.get()
        if built and not built.is_set():  # models are loaded one at a time, so it would wait for ever
            raise Unavailable(f"{self.name} is not loaded, and a model that is being built cannot wait for it")
        if self.failure and self.clock() < self._failed_at + RETRY_SECONDS:
            raise Unavailable(self.failure)
        if self.waiting >= self.settings.max_waiting:
            raise Overloaded(f"{self.waiting} calls are waiting for {self.name} to be loaded (max_waiting)")
        lease.pending = Future()
        lease.pending.set_running_or_notify_cancel()  # so that a caller who leaves cannot cancel it
        self._waiting[lease] = self.clock()
        self.wake_registry()

    def _take_waiting(self) -> list[tuple[Lease, Future[ReplicaPool]]]:
        waiting = self._waiting
        self._waiting = {}
        return [(lease, lease.pending) for lease in waiting if lease.pending]

    def _refuse_waiting(self, error: BentobeltError) -> None:
        for _, pending in self._take_waiting():
            pending.set_exception(copy.copy(error))

    def _removed(self) -> UnknownModel:
        return UnknownModel(f"the model {self.name!r} has been removed", "model")

    def _not_running(self) -> Unavailable:
        return Unavailable(f"{self.name} is unavailable: it is not running")
