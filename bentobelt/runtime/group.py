"""Starting, watching and stopping the pools of replicas in one process."""

import difflib
import gc
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from bentobelt import machine
from bentobelt.errors import StartupError
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.loops import ServerLoop
from bentobelt.runtime.pool import ReplicaPool
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.settings import Settings


@runtime_checkable
class OwnSettings(Protocol):
    @property
    def own_settings(self) -> Mapping[str, Any]: ...


class Place(NamedTuple):
    """Where a replica lives. Each place has one thread."""

    device: str | None
    replica: int


class RunnerGroup:
    """The pools of runners that share devices. Replica i of each lives on the same thread, so they take turns there.

    `replicas` and `balance` hold where neither the settings nor a runner's spec say.
    """

    def __init__(
        self,
        pools: Sequence[ReplicaPool],
        settings: Settings,
        replicas: int | None = None,
        balance: Balance | None = None,
    ) -> None:
        self.pools = pools
        self._settings = settings
        self._default_replicas = replicas
        self._default_balance = balance
        self._threads: dict[Place, DeviceThread] = {}
        self._server: ServerLoop | None = None
        self._closed = threading.Event()
        self._methods = {pool: self._configured_methods(pool.spec) for pool in pools}

    def start(self, server: ServerLoop | None = None) -> None:
        """Returns when every replica is built and warm."""
        self._server = server
        self._closed.clear()
        places = {pool: self._places(pool.spec) for pool in self.pools}
        max_replicas = max(map(len, places.values()), default=1)
        cores = self._settings.threads or machine.cores()
        cores_each = max(1, cores // max_replicas)
        try:
            for pool in self.pools:
                self._start_pool(pool, places[pool], cores_each)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, name="bentobelt-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        models = [weakref.ref(each.instance) for pool in self.pools if not pool.spec.adopted for each in pool.replicas]
        for pool in self.pools:
            pool.close()
        while self._threads:
            _, thread = self._threads.popitem()
            thread.stop()
        if self._server:
            self._server.release()
        if any(model() is not None for model in models):
            _collect_garbage()

    @property
    def ready(self) -> bool:
        """Every runner has a replica that takes calls."""
        return all(pool.ready for pool in self.pools)

    @property
    def whole(self) -> bool:
        """No replica is dead or stuck."""
        return all(pool.whole for pool in self.pools)

    def status(self) -> list[dict[str, Any]]:
        """A row for each lane of each replica."""
        rows = []
        for pool in self.pools:
            for index, replica in enumerate(pool.replicas):
                for row in replica.status():
                    rows.append({"runner": pool.spec.name, "replica": index, **row})
        return rows

    def check_names(self) -> None:
        """Refuse a concurrency setting for a method that these runners do not have."""
        known = []
        for pool in self.pools:
            for method_name in pool.spec.methods:
                known += _setting_names(pool.spec, method_name)
        for name in self._settings.concurrency:
            if name not in known:
                nearest = "".join(difflib.get_close_matches(name, known, n=1, cutoff=0))
                raise StartupError(f"setting concurrency: there is no method {name!r}: did you mean {nearest}?")

    def examine(self, now: float) -> None:
        for pool in self.pools:
            for replica in pool.replicas:
                replica.examine(now, self._settings.stuck_s)

    def _watch(self) -> None:
        interval = min(1.0, self._settings.stuck_s / 4)
        while not self._closed.wait(interval):
            self.examine(time.monotonic())

    def _count_gpus(self) -> int:
        import torch  # here, so that the supervisor of `bentoml serve` does without it

        if self._settings.device == "cpu":
            return 0
        gpus = torch.cuda.device_count()
        if self._settings.device == "cuda" and not gpus:
            raise StartupError("setting device: cuda was asked for, but torch finds no GPU")
        return gpus

    def _places(self, spec: RunnerSpec) -> list[Place]:
        """By default one on each GPU, or else one on the CPU."""
        if spec.adopted:
            return [Place(None, index) for index in range(len(spec.adopted))]
        gpus = self._count_gpus()
        count = self._settings.replicas or spec.replicas or self._default_replicas
        if gpus and "nvidia.com/gpu" in spec.runnable.SUPPORTED_RESOURCES:
            return [Place(f"cuda:{index % gpus}", index) for index in range(count or gpus)]
        return [Place("cpu", index) for index in range(count or 1)]

    def _start_pool(self, pool: ReplicaPool, places: list[Place], cores_each: int) -> None:
        threads = (self._thread_at(place, cores_each) for place in places)
        balance = self._settings.balance or pool.spec.balance or self._default_balance
        pool.start(threads, self._methods[pool], self._settings_of(pool.spec), balance)

    def _thread_at(self, place: Place, cores: int) -> DeviceThread:
        if place not in self._threads:
            device = None
            if place.device:
                import torch

                device = torch.device(place.device)
            target_gap = self._settings.target_gap_ms / 1000
            self._threads[place] = DeviceThread(device, cores, target_gap, self._server)
        return self._threads[place]

    def _settings_of(self, spec: RunnerSpec) -> Settings:
        """An argument such as a Model can bring settings of its own."""
        settings = spec.settings or self._settings
        for argument in spec.init.values():
            if isinstance(argument, OwnSettings):
                settings = settings.model_copy(update=argument.own_settings)
        return settings

    def _configured_methods(self, spec: RunnerSpec) -> dict[str, Method]:
        """The methods, with the concurrency that the settings give them."""
        concurrency = (spec.settings or self._settings).concurrency
        configured = dict(spec.methods)
        for name, method in spec.methods.items():
            counts = [concurrency[each] for each in _setting_names(spec, name) if each in concurrency]
            if not counts:
                continue
            if method.self_scheduled:
                raise StartupError(f"setting concurrency: {name} schedules its own calls, so set max_running instead")
            configured[name] = replace(method, concurrency=counts[0])
        return configured


def _collect_garbage() -> None:
    """For a model that is part of a cycle. If it was alive when a service froze the heap, it would never be freed."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()


def _setting_names(spec: RunnerSpec, method_name: str) -> list[str]:
    """What the concurrency setting may call a method, the narrowest name first."""
    return [f"{spec.name}.{method_name}", f"{spec.runnable.__name__}.{method_name}", method_name]
