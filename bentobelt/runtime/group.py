"""Starting, watching and stopping the models of one process."""

import difflib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bentobelt.errors import StartupError, Unavailable
from bentobelt.runtime import meters
from bentobelt.runtime.entry import Entry
from bentobelt.runtime.loading import Loading, collect_garbage
from bentobelt.runtime.loops import ServerLoop
from bentobelt.runtime.places import Places
from bentobelt.runtime.registry import Registry
from bentobelt.runtime.spec import Balance
from bentobelt.runtime.status import status_rows
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)


class RunnerGroup:
    """The runners that share devices. `replicas` and `balance` hold where neither the settings nor a spec say."""

    def __init__(
        self,
        entries: Sequence[Entry],
        settings: Settings,
        replicas: int | None = None,
        balance: Balance | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings = settings
        self._entries = list(entries)
        self._default_replicas = replicas
        self._default_balance = balance
        self._clock = clock
        self._loading: Loading | None = None
        self._registry: Registry | None = None
        self._server: ServerLoop | None = None
        self._closed = threading.Event()
        for entry in entries:
            self.enroll(entry)

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in self._entries if not entry.is_removed]

    @property
    def all_entries(self) -> list[Entry]:
        """With those that have been removed."""
        return list(self._entries)

    @property
    def is_started(self) -> bool:
        return self._registry is not None

    @property
    def registry(self) -> Registry:
        if self._registry is None:
            raise Unavailable("the models are not running")
        return self._registry

    def enroll(self, entry: Entry) -> None:
        """It is to follow this group's settings and clock."""
        entry.group_settings = self.settings
        entry.clock = self._clock
        entry.spec.methods_under(entry.settings)  # which refuses what cannot be set

    def add(self, entry: Entry) -> None:
        """Before the start. After it, the registry installs one."""
        self._entries.append(entry)

    def start(self, server: ServerLoop | None = None) -> None:
        """Returns when every replica is built and warm, but for those of the models that are on demand."""
        self._server = server
        self._closed.clear()
        places = Places([entry.spec for entry in self._entries], self.settings, self._default_replicas, server)
        self._loading = Loading(self._entries, places, self.settings, self._default_balance, self._clock)
        for entry in self._entries:
            if entry.settings.on_demand and not entry.is_on_demand:
                logger.warning("on_demand does not hold for %s: BentoML makes a plain class's instance", entry.name)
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
        built = [entry for entry in self._entries if entry.spec.adopted is None]
        models = [weakref.ref(each.instance) for entry in built for each in entry.replicas]
        if self._loading:
            self._loading.close([pool for entry in self._entries for pool in entry.stop()])
        if self._server:
            self._server.release()
        if any(model() is not None for model in models):
            collect_garbage()

    @property
    def ready(self) -> bool:
        """Every runner has a replica that takes calls, or will load one for them."""
        return self.is_started and all(_is_ready(entry) for entry in self.entries)

    @property
    def whole(self) -> bool:
        """No replica is dead or stuck."""
        return all(pool.whole for entry in self.entries for pool in entry.pools)

    def status(self) -> list[dict[str, Any]]:
        """A row for each lane of each replica, and one for each model that is not loaded."""
        return [row for entry in self._entries for row in status_rows(entry, self.is_started)]

    def listing(self) -> dict[str, Any]:
        """The models, and what the ledgers hold."""
        ledgers = list(self._loading.places.ledgers.values()) if self._loading else []
        totals = meters.totals()
        return {
            "models": [self._described(entry, totals) for entry in self.entries],
            "devices": [{"name": each.device, "total_bytes": each.total, "free_bytes": each.free} for each in ledgers],
        }

    def check_names(self) -> None:
        """Refuse a concurrency setting for a method that these runners do not have."""
        known = []
        for entry in self._entries:
            for method_name in entry.spec.methods:
                known += entry.spec.setting_names(method_name)
        for name in self.settings.concurrency:
            if name not in known:
                nearest = "".join(difflib.get_close_matches(name, known, n=1, cutoff=0))
                raise StartupError(f"setting concurrency: there is no method {name!r}: did you mean {nearest}?")

    def examine(self, now: float) -> None:
        for entry in list(self._entries):
            for pool in entry.pools:
                for replica in pool.replicas:
                    replica.examine(now, self.settings.stuck_s)

    def _watch(self) -> None:
        interval = min(1.0, self.settings.stuck_s / 4)
        while not self._closed.wait(interval):
            self.examine(time.monotonic())

    def _described(self, entry: Entry, totals: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
        pools = entry.pools
        held = self._loading.held_by(pools) if self._loading else {}
        precision = next((getattr(each.instance, "precision", None) for each in entry.replicas), None)
        return {
            "name": entry.name,
            "state": self._state(entry),
            "version": entry.spec.version,
            **dict.fromkeys(("location", "commit", "digest")),
            **entry.source,
            "on_demand": entry.is_on_demand,
            "memory_bytes": sum(held.values()),
            "precision": precision if isinstance(precision, str) else None,
            "running": sum(len(pool.leases) for pool in pools),
            "waiting": entry.waiting,
            "adapters": entry.adapter_names,
            "adapter_states": entry.adapter_states,
            "error": entry.failure,
            "totals": {"requests": entry.requests, **totals.get(entry.name, {})},
        }

    def _state(self, entry: Entry) -> str:
        if entry.pool:
            return "replacing" if entry.is_loading else "loaded"
        if entry.is_loading or not (self.is_started or entry.is_on_demand):
            return "loading"
        if entry.retired:
            return "unloading"
        return "failed" if entry.failure else "unloaded"


def _is_ready(entry: Entry) -> bool:
    pool = entry.pool
    return pool.ready if pool else entry.is_on_demand or not entry.failure
