"""Loading, unloading and replacing models while others are served. One thread does it all, one thing at a time."""

import gc
import logging
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bentobelt.errors import BentobeltError, StartupError, Unavailable
from bentobelt.machine import in_words, shrinking_heaps
from bentobelt.runtime.registry import eviction
from bentobelt.runtime.registry.eviction import Tenant
from bentobelt.runtime.registry.ledger import enough_for
from bentobelt.runtime.registry.loading import Loading, Sized, collect_garbage
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.spec import RunnerSpec

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25  # between two looks at who is idle, or has had its turn


@dataclass(frozen=True)
class _Job:
    work: Callable[[], None]
    since: float
    done: Future[None] = field(default_factory=Future)


class _Abandoned(Exception):
    """Nobody waits for the model any more."""


class Registry:
    """The methods that change something return once they have, and raise StartupError if they have not."""

    def __init__(self, loading: Loading) -> None:
        self._loading = loading
        self._served_models = loading.served_models
        self._clock = loading.clock
        self._jobs: deque[_Job] = deque()
        self._news = threading.Event()
        self._is_closed = False
        for served in self._served_models:
            served.wake_registry = self._news.set
        threading.Thread(target=self._run, name="bentobelt-registry", daemon=True).start()

    def close(self) -> None:
        """A model that is being built is closed when it is done."""
        self._is_closed = True
        self._news.set()

    def install(self, served: ServedModel, spec: RunnerSpec) -> None:
        """Add a served model, or give it a new version. Its files are fetched on the caller's thread."""
        version = served.spec.version + 1 if served in self._served_models else 1
        spec = replace(spec, version=version, is_reload=False)
        with self._loading.new_threads(spec) as threads:
            sized = self._prepare(served, spec, threads[0])
            self._in_turn(partial(self._install, served, sized, threads))

    def load(self, served: ServedModel) -> None:
        self._in_turn(partial(self._load, served, is_wanted=lambda: True))

    def unload(self, served: ServedModel) -> None:
        """Its running calls end first, after this has returned. The next call loads it again."""
        self._in_turn(served.retire)

    def remove(self, served: ServedModel) -> None:
        self._in_turn(served.remove)

    def amend(
        self, served: ServedModel, settings: Mapping[str, Any], apply: Callable[[Any], None], more_bytes: int
    ) -> None:
        """Change settings with no new version: `apply` does it to each instance, on its thread.

        If that takes memory, the model is loaded to try it.
        """
        self._in_turn(partial(self._amend, served, settings, apply, more_bytes))

    def _in_turn(self, work: Callable[[], None]) -> None:
        job = _Job(work, self._clock())
        self._jobs.append(job)
        self._news.set()
        if self._is_closed:
            raise _stopping()
        job.done.result()

    def _run(self) -> None:
        while not self._is_closed:
            with _logging_failure("Looking after the models"):
                self._news.clear()
                self._sweep()
                if job := self._next_job():
                    self._do(job)
                    del job
                    continue
            self._news.wait(TICK_SECONDS if any(served.is_on_demand for served in self._served_models) else None)
        while self._jobs:
            self._jobs.popleft().done.set_exception(_stopping())

    def _next_job(self) -> _Job | None:
        """Whichever has waited longest: a change, or a model that has callers."""
        loads = []
        for served in self._served_models:
            if (since := served.wanted_since) is not None:
                loads.append(_Job(partial(self._load, served, partial(_has_callers, served)), since))
        first = min(loads, key=lambda job: job.since, default=None)
        if self._jobs and (first is None or self._jobs[0].since <= first.since):
            return self._jobs.popleft()
        return first

    def _do(self, job: _Job) -> None:
        try:
            job.work()
        except BaseException as error:
            failure = _for_callers(error)
        else:
            self._sweep()
            job.done.set_result(None)
            return
        with _logging_failure("Freeing a model that was half built"):
            collect_garbage()
        job.done.set_exception(failure)

    def _sweep(self) -> None:
        """Retire what has been idle for long, and close what has been retired and has no calls left."""
        for served in self._served_models:
            with _logging_failure(f"Unloading {served.name}"):
                self._retire_if_idle(served)
                self._close_drained(served)

    def _retire_if_idle(self, served: ServedModel) -> None:
        pool = served.pool
        is_idle = pool is not None and not pool.leases and served.is_on_demand
        if is_idle and self._clock() >= served.last_used + served.settings.unload_after_s:
            served.retire()

    def _close_drained(self, served: ServedModel) -> None:
        drained = served.take_drained()
        if not drained:
            return
        freed = sum(self._loading.held_by(drained).values())
        for pool in drained:
            with _logging_failure(f"Waiting for the last calls of {served.name}"):
                pool.wait_until_quiet(served.settings.drain_s)
        with shrinking_heaps():
            self._loading.close(drained)
            del pool, drained
            collect_garbage()
        which = f"the old version of {served.name}" if served.pool else served.name
        logger.info("Unloaded %s, which held %s", which, in_words(freed))

    def _prepare(self, served: ServedModel, spec: RunnerSpec, thread: DeviceThread) -> Sized:
        """All that needs no room, so that nobody is unloaded for a download, or for a model that is then refused."""
        sized = self._loading.size(served, spec.afresh(), thread)
        self._loading.check_fit(served, sized)
        for files in sized.spec.model_files.values():
            files._fetch_weights()
        return sized

    def _load(self, served: ServedModel, is_wanted: Callable[[], bool]) -> None:
        """Its current spec, unless that is loaded."""
        if served.pool:
            return
        served.is_loading = True
        try:
            with self._loading.new_threads(served.spec) as threads:
                sized = self._prepare(served, replace(served.spec, is_reload=True), threads[0])
                self._build(served, sized, threads, is_wanted)
        except _Abandoned:
            return
        except BaseException as error:
            failure = _for_callers(error, served.name)
            logger.error("%s could not be loaded: %s", served.name, failure)
            served.fail(f"{served.name} could not be loaded: {failure}")
            raise failure from None
        finally:
            served.is_loading = False

    def _install(self, served: ServedModel, sized: Sized, threads: Sequence[DeviceThread]) -> None:
        was_loaded = served.pool is not None
        try:
            self._build(served, self._with_same_cache(served, sized), threads, is_wanted=lambda: True)
        except BaseException as error:
            failure = _for_callers(error, served.name)
        else:
            self._register(served)
            return
        logger.warning("%s stays as it was, since its new version could not be loaded: %s", served.name, failure)
        if was_loaded and not served.pool:  # they were to change places
            collect_garbage()
            self._load(served, is_wanted=lambda: True)
        raise failure

    def _register(self, served: ServedModel) -> None:
        if served not in self._served_models:
            served.wake_registry = self._news.set
            self._served_models.append(served)

    def _with_same_cache(self, served: ServedModel, sized: Sized) -> Sized:
        """Or a version that only just fits beside the old one would keep a small cache after that has gone."""
        if served.pool is None:
            return sized
        held_each = sum(self._loading.held_by([served.pool]).values()) // len(self._loading.sizes[served].placements)
        cache_bytes = held_each - self._loading.sizes[served].need.least
        return replace(sized, kept=min(sized.need.most, sized.need.least + cache_bytes))

    def _build(
        self, served: ServedModel, sized: Sized, threads: Sequence[DeviceThread], is_wanted: Callable[[], bool]
    ) -> None:
        self._loading.check_fit(served, sized)
        needed = {device: max(enough_for(needs), sized.kept * len(needs)) for device, needs in sized.needs.items()}
        self._make_room(needed, is_wanted, replacing=served)
        self._loading.build(served, sized, threads)
        if self._is_closed:
            self._loading.close(served.stop())
            raise _stopping()
        if gc.get_freeze_count():  # as at a service's start
            gc.collect()
            gc.freeze()
        pools = served.pools[:1]
        held = sum(self._loading.held_by(pools).values())
        source = "".join(f", {name} {value!r}" for name, value in served.source.items() if value)
        logger.info("Loaded %s in %.1f s, which holds %s%s", served.name, pools[0].load_seconds, in_words(held), source)
        if not sized.is_known:  # it may have turned out too large to stay with the others
            self._evict(dict.fromkeys(needed, 0), keeping=served)

    def _make_room(
        self,
        needed: Mapping[str, int],
        is_wanted: Callable[[], bool],
        replacing: ServedModel | None = None,
        keeping: ServedModel | None = None,
    ) -> None:
        """Returns when these bytes are free on each device, or when nothing more can be unloaded."""
        while True:
            self._news.clear()
            self._sweep()
            if all(self._loading.placements.ledger(device).free >= size for device, size in needed.items()):
                return
            if self._is_closed:
                raise _stopping()
            if not is_wanted():
                raise _Abandoned
            if not self._evict(needed, replacing, keeping) and not any(each.retired for each in self._served_models):
                return
            if all(pool.leases for each in self._served_models for pool in each.retired):
                self._news.wait(TICK_SECONDS)

    def _evict(
        self, needed: Mapping[str, int], replacing: ServedModel | None = None, keeping: ServedModel | None = None
    ) -> bool:
        """Retire those that must go and have had their turn. Returns whether any must."""
        leaving = self._loading.held_by([pool for served in self._served_models for pool in served.retired])
        ledger = self._loading.placements.ledger
        lacking = {device: size - ledger(device).free - leaving[device] for device, size in needed.items()}
        served_models = {served.name: served for served in self._served_models if served.pool and served is not keeping}
        tenants = [
            self._tenant(served, is_replaced=served is replacing)
            for served in served_models.values()
            if served.is_on_demand or served is replacing
        ]
        chosen = eviction.choose([each for each in tenants if not lacking.keys().isdisjoint(each.held)], lacking)
        for tenant in chosen:
            if self._clock() >= tenant.leaves_at:
                served_models[tenant.name].retire()
        return bool(chosen)

    def _tenant(self, served: ServedModel, is_replaced: bool) -> Tenant:
        pool = served.pools[0]
        held = self._loading.held_by([pool])
        if is_replaced:
            return Tenant(served.name, held, is_busy=False, leaves_at=self._clock())
        idle_since = None if pool.leases else served.last_used
        leaves_at = eviction.leaves_at(pool.loaded_at, pool.load_seconds, idle_since)
        return Tenant(served.name, held, is_busy=idle_since is None, leaves_at=leaves_at)

    def _amend(
        self, served: ServedModel, settings: Mapping[str, Any], apply: Callable[[Any], None], more_bytes: int
    ) -> None:
        if more_bytes:
            self._load(served, is_wanted=lambda: True)
            with served.lease():  # or it could be taken for idle meanwhile
                self._make_room_within(served, more_bytes)
        for index, replica in enumerate(served.replicas):
            try:
                replica.run(apply)
            except BaseException:
                if index:  # the replicas differ now, so all are loaded anew
                    served.retire()
                raise
        if served.pool:
            self._loading.recount(served.pool)
        served.spec = replace(served.spec, changed_settings={**served.spec.changed_settings, **settings})

    def _make_room_within(self, served: ServedModel, more_bytes: int) -> None:
        needed = {device: more_bytes * len(needs) for device, needs in self._loading.sizes[served].needs.items()}
        self._make_room(needed, is_wanted=lambda: True, keeping=served)
        for device, size in needed.items():
            free = max(0, self._loading.placements.ledger(device).free)
            if size > free:
                raise StartupError(f"it needs {in_words(size)}, and the models leave {in_words(free)} on {device}")


@contextmanager
def _logging_failure(work: str) -> Iterator[None]:
    """If this thread ended, every later load and change would wait for ever."""
    try:
        yield
    except BaseException:
        logger.exception("%s has failed", work)


def _has_callers(served: ServedModel) -> bool:
    return served.waiting > 0


def _stopping() -> Unavailable:
    return Unavailable("the server is stopping")


def _for_callers(error: BaseException, name: str = "a model") -> BentobeltError:
    """Without the traceback, whose frames hold what had been built."""
    if not isinstance(error, BentobeltError):
        logger.error("Loading %s has failed:\n%s", name, "".join(traceback.format_exception(error)).rstrip())
        return StartupError(f"it raised {type(error).__name__}; the server's log has more")
    return type(error)(str(error), error.param)
