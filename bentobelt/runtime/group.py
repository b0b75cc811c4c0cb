"""Starting, watching and stopping the runners of one process."""

import difflib
import gc
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from bentobelt import machine
from bentobelt.errors import StartupError
from bentobelt.runtime.runnable import Method
from bentobelt.runtime.runner import Balance, Runner
from bentobelt.settings import Settings

if TYPE_CHECKING:
    from bentobelt.runtime.device import DeviceThread


@runtime_checkable
class OwnSettings(Protocol):
    @property
    def own_settings(self) -> Mapping[str, Any]: ...


class RunnerGroup:
    """Runners that share devices. Replica i of each lives on the same thread, so they take turns there."""

    def __init__(
        self, runners: Sequence[Runner], settings: Settings, replicas: int | None = None, balance: Balance | None = None
    ) -> None:
        self.runners, self._settings, self._count, self._balance = runners, settings, replicas, balance
        self._threads: dict[tuple[str, int], DeviceThread] = {}
        self._closed = threading.Event()
        self._methods = {runner: self._configured_methods(runner) for runner in runners}

    def start(self) -> None:
        """Returns when every replica is built and warm."""
        import torch

        from bentobelt.runtime.device import DeviceThread
        from bentobelt.runtime.replica import Replica

        settings = self._settings
        gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
        if settings.device == "cuda" and not gpus:
            raise StartupError("setting device: cuda was asked for, but torch finds no GPU")
        devices = {}
        for runner in self.runners:
            usable = gpus if "nvidia.com/gpu" in runner.runnable.SUPPORTED_RESOURCES else 0
            count = settings.replicas or runner._count or self._count or usable or 1
            devices[runner] = [f"cuda:{index % usable}" if usable else "cpu" for index in range(count)]
        share = max(1, (settings.threads or machine.cores()) // max(map(len, devices.values()), default=1))
        target_gap = settings.target_gap_ms / 1000
        try:
            for runner, places in devices.items():
                runner._balance, runner._replicas = settings.balance or runner._balance or self._balance, []
                own_settings = self._settings_of(runner)
                for index, device in enumerate(places):
                    if (device, index) not in self._threads:
                        self._threads[device, index] = DeviceThread(torch.device(device), share, target_gap)
                    thread, methods = self._threads[device, index], self._methods[runner]
                    replica = Replica(runner.name, runner.runnable, runner._init, methods, thread, own_settings)
                    runner._replicas.append(replica)
                runner.runnable._reconcile_replicas([each.instance for each in runner._replicas if each.instance])
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._watch, name="bentobelt-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for runner in self.runners:
            replicas, runner._replicas = runner._replicas, []
            for replica in replicas:
                replica.close()
        while self._threads:
            self._threads.popitem()[1].stop()
        _collect_garbage()

    @property
    def ready(self) -> bool:
        """Every runner has a replica that takes calls."""
        return all(any(not replica.trouble for replica in runner._replicas) for runner in self.runners)

    @property
    def whole(self) -> bool:
        """No replica is dead or stuck."""
        return not any(replica.trouble for runner in self.runners for replica in runner._replicas)

    def status(self) -> list[dict[str, Any]]:
        replicas = [(runner.name, *each) for runner in self.runners for each in enumerate(runner._replicas)]
        return [
            {"runner": name, "replica": index, **row} for name, index, replica in replicas for row in replica.status()
        ]

    def check_names(self) -> None:
        """Refuse a concurrency setting for a method that these runners do not have."""
        known = [each for runner in self.runners for key in runner._methods for each in _names(runner, key)]
        for name in self._settings.concurrency.keys() - known:
            nearest = difflib.get_close_matches(name, known, 1, 0)
            raise StartupError(f"setting concurrency: there is no method {name!r}: did you mean {''.join(nearest)}?")

    def examine(self, now: float) -> None:
        for runner in self.runners:
            for replica in runner._replicas:
                replica.examine(now, self._settings.stuck_s)

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._settings.stuck_s / 4)):
            self.examine(time.monotonic())

    def _settings_of(self, runner: Runner) -> Settings:
        """An argument such as a Model can bring settings of its own."""
        settings = runner._settings or self._settings
        for argument in runner._init.values():
            if isinstance(argument, OwnSettings):
                settings = settings.model_copy(update=argument.own_settings)
        return settings

    def _configured_methods(self, runner: Runner) -> dict[str, Method]:
        configured, chosen = dict(runner._methods), (runner._settings or self._settings).concurrency
        for key, method in runner._methods.items():
            if count := next((chosen[name] for name in _names(runner, key) if name in chosen), None):
                if method.self_scheduled:
                    raise StartupError(
                        f"setting concurrency: {key} schedules its own calls, so set max_running instead"
                    )
                configured[key] = replace(method, concurrency=count)
        return configured


def _collect_garbage() -> None:
    """A model is full of cycles, and one that was alive when a service froze the heap would never be freed."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()


def _names(runner: Runner, method: str) -> tuple[str, ...]:
    return f"{runner.name}.{method}", f"{runner.runnable.__name__}.{method}", method
