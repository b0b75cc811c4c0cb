"""Starting, watching and stopping the models of one process."""

import difflib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bentobelt.errors import StartupError, Unavailable
from bentobelt.runtime.calls.loops import ServerLoop
from bentobelt.runtime.registry.loading import Loading, collect_garbage
from bentobelt.runtime.registry.placement import Placements
from bentobelt.runtime.registry.registry import Registry
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.registry.status import status_rows
from bentobelt.runtime.spec import Balance
from bentobelt.runtime.telemetry import meters
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


class RunnerGroup:
    """The runners that share devices. `replicas` and `balance` hold where neither the settings nor a spec say."""

    def __init__(
        self,
        served_models: Sequence[ServedModel],
        settings: Settings,
        replicas: int | None = None,
        balance: Balance | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self.all_models = list(served_models)  # with the removed ones. After the start, only the registry adds one
        self._default_replicas = replicas
        self._default_balance = balance
        self._clock = clock
        self._loading: Loading | None = None
        self._registry: Registry | None = None
        self._server: ServerLoop | None = None
        self._closed = threading.Event()
        for served in served_models:
            self.enroll(served)

    @property
    def served_models(self) -> list[ServedModel]:
        return [served for served in self.all_models if not served.is_removed]

    @property
    def is_started(self) -> bool:
        return self._registry is not None

    @property
    def registry(self) -> Registry:
        if self._registry is None:
            raise Unavailable("the models are not running")
        return self._registry

    def enroll(self, served: ServedModel) -> None:
        """It is to follow this group's settings and clock."""
        served.group_settings = self.settings
        served.clock = self._clock
        served.spec.methods_under(served.settings)  # which refuses what cannot be set

    def start(self, server: ServerLoop | None = None) -> None:
        """Returns when every replica is built and warm, but for those of the models that are on demand."""
        self._server = server
        self._closed.clear()
        placements = Placements(
            [served.spec for served in self.all_models], self.settings, self._default_replicas, server
        )
        self._loading = Loading(self.all_models, placements, self.settings, self._default_balance, self._clock)
        for served in self.all_models:
            if served.settings.on_demand and not served.is_on_demand:
                logger.warning("on_demand does not hold for %s: BentoML makes a plain class's instance", served.name)
        try:
            self._loading.start()
        except BaseException:
            self.close()
            raise
        self._registry = Registry(self._loading)
        threading.Thread(target=self._watch, name="bentobelt-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._registry:
            self._registry.close()
            self._registry = None
        built = [served for served in self.all_models if served.spec.adopted is None]
        models = [weakref.ref(each.instance) for served in built for each in served.replicas]
        if self._loading:
            self._loading.close([pool for served in self.all_models for pool in served.stop()])
        if self._server:
            self._server.release()
        if any(model() is not None for model in models):
            collect_garbage()

    @property
    def ready(self) -> bool:
        """Every runner has a replica that takes calls, or will load one for them."""
        return self.is_started and all(_is_ready(served) for served in self.served_models)

    @property
    def whole(self) -> bool:
        """No replica is dead or stuck."""
        return all(pool.whole for served in self.served_models for pool in served.pools)

    def status(self) -> list[dict[str, Any]]:
        """A row for each lane of each replica, and one for each model that is not loaded."""
        return [row for served in self.all_models for row in status_rows(served, self.is_started)]

    def listing(self) -> dict[str, Any]:
        """The models, and what the ledgers hold."""
        ledgers = list(self._loading.placements.ledgers.values()) if self._loading else []
        totals = meters.totals()
        return {
            "models": [self._described(served, totals) for served in self.served_models],
            "devices": [{"name": each.device, "total_bytes": each.total, "free_bytes": each.free} for each in ledgers],
        }

    def check_names(self) -> None:
        """Refuse a concurrency setting for a method that these runners do not have."""
        known = []
        for served in self.all_models:
            for method_name in served.spec.methods:
                known += served.spec.setting_names(method_name)
        for name in self.settings.concurrency:
            if name not in known:
                nearest = "".join(difflib.get_close_matches(name, known, n=1, cutoff=0))
                raise StartupError(f"setting concurrency: there is no method {name!r}: did you mean {nearest}?")

    def examine(self, now: float) -> None:
        for served in list(self.all_models):
            for pool in served.pools:
                for replica in pool.replicas:
                    replica.examine(now, self.settings.stuck_s)

    def _watch(self) -> None:
        interval = min(1.0, self.settings.stuck_s / 4)
        while not self._closed.wait(interval):
            self.examine(time.monotonic())

    def _described(self, served: ServedModel, totals: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
        pools = served.pools
        held = self._loading.held_by(pools) if self._loading else {}
        precision = next((getattr(each.instance, "precision", None) for each in served.replicas), None)
        return {
            "name": served.name,
            "state": self._state(served),
            "version": served.spec.version,
            **dict.fromkeys(("location", "commit", "digest")),
            **served.source,
            "on_demand": served.is_on_demand,
            "memory_bytes": sum(held.values()),
            "precision": precision if isinstance(precision, str) else None,
            "running": sum(len(pool.leases) for pool in pools),
            "waiting": served.waiting,
            "adapters": served.adapter_names,
            "adapter_states": served.adapter_states,
            "error": served.failure,
            "totals": {"requests": served.requests, **totals.get(served.name, {})},
        }

    def _state(self, served: ServedModel) -> str:
        if served.pool:
            return "replacing" if served.is_loading else "loaded"
        if served.is_loading or not (self.is_started or served.is_on_demand):
            return "loading"
        if served.retired:
            return "unloading"
        return "failed" if served.failure else "unloaded"


def _is_ready(served: ServedModel) -> bool:
    pool = served.pool
    return pool.ready if pool else served.is_on_demand or not served.failure
