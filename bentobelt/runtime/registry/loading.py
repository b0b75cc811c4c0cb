"""Building and closing versions of models, each within its memory budget."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from bentobelt import machine
from bentobelt.errors import StartupError
from bentobelt.memory import Need
from bentobelt.runtime.registry.placement import Placement, Placements
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.replicas.pool import ReplicaPool
from bentobelt.runtime.replicas.processes.channel import Start
from bentobelt.runtime.replicas.processes.replicas import ProcessReplicas
from bentobelt.runtime.replicas.replica import Replica
from bentobelt.runtime.spec import Balance, ModelFiles, RunnerSpec
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)

UNKNOWN = Need.exactly(0)


@dataclass(frozen=True)
class Sized:
    """A version that is yet to be built."""

    spec: RunnerSpec
    settings: Settings
    placements: Sequence[Placement]
    need: Need  # of each replica
    is_known: bool  # or else it is measured as it is built, and `need` is what it took the last time
    kept: int = 0  # by each replica, if there is room, to have as large a cache as the version that it replaces

    @property
    def needs(self) -> dict[str, list[Need]]:
        """Of its replicas, by device."""
        by_device = defaultdict(list)
        for placement in self.placements:
            if placement.device:
                by_device[placement.device].append(self.need)
        return by_device


class Loading:
    """`served_models` is the group's own list. One thread at a time builds and closes."""

    def __init__(
        self,
        served_models: list[ServedModel],
        placements: Placements,
        settings: Settings,
        balance: Balance | None,
        clock: Callable[[], float],
    ) -> None:
        self.served_models = served_models
        self.placements = placements
        self.clock = clock
        self.sizes: dict[ServedModel, Sized] = {}  # of each one's current spec
        self._settings = settings
        self._default_balance = balance

    def start(self) -> None:
        """Size all the models, refuse what cannot fit, and only then load those that are not on demand."""
        for served in self.served_models:
            placements = self.placements.of(served.spec)
            self.sizes[served] = Sized(served.spec, served.settings, placements, UNKNOWN, is_known=False)
            if not served.is_removed:
                with _failing_alone(served), ExitStack() as sizing:
                    thread = self.placements.new_thread(placements[0])
                    sizing.callback(thread.stop)
                    self.sizes[served] = self.size(served, served.spec, thread)
                    if files := _model_files(served.spec, served.settings):
                        served.source = files._source(with_digest=False)
        usable = [served for served in self.served_models if not (served.is_removed or served.failure)]
        residents = [served for served in usable if not served.is_on_demand]
        for served in usable:
            earlier = residents[: residents.index(served)] if served in residents else residents
            with _failing_alone(served):
                self._check_fit(self.sizes[served], earlier)
        for served in [each for each in residents if not each.failure]:
            with _failing_alone(served), self.new_threads(served.spec) as threads:
                self.build(served, self.sizes[served], threads)

    def size(self, served: ServedModel, spec: RunnerSpec, thread: DeviceThread) -> Sized:
        """It fetches no weights, and raises StartupError for what can be refused without them."""
        settings = spec.settings_within(self._settings)
        need = None
        if spec.memory is not None:
            need = Need.exactly(spec.memory)
        elif spec.adopted is None:
            need = thread.build(partial(spec.runnable._need, spec, settings, thread.device, thread.threads))
        before = self.sizes[served].need if served in self.sizes else UNKNOWN
        return Sized(spec, settings, self.placements.of(spec), need or before, is_known=need is not None)

    def check_fit(self, served: ServedModel, sized: Sized) -> None:
        """Raises StartupError unless it fits once every model that may be unloaded for it is."""
        self._check_fit(sized, [each for each in self.served_models if each is not served and _stays(each)])

    def build(self, served: ServedModel, sized: Sized, threads: Sequence[DeviceThread]) -> None:
        """The served model's calls go to the new version once this returns. If it raises, nothing has changed."""
        spec = sized.spec
        started = self.clock()
        memory_budgets = self._memory_budgets(served, sized)
        pool = ReplicaPool(spec.name, self._settings.balance or spec.balance or self._default_balance)
        served.is_loading = True
        try:
            files = _model_files(spec, sized.settings)
            check_unchanged = files._watch() if files else None
            if spec.in_processes:
                sized = self._add_workers(pool, sized, threads[0], memory_budgets)
            else:
                for placement, thread in zip(sized.placements, threads, strict=True):
                    sized = self._add_replica(pool, sized, placement, thread, memory_budgets)
            if files and check_unchanged:
                pool.source = files._source(with_digest=True)
                check_unchanged()
            if spec.adopted is None and not spec.in_processes:
                spec.runnable._reconcile_replicas([replica.instance for replica in pool.replicas])
        except BaseException:
            self.close([pool])
            raise
        finally:
            served.is_loading = False
        pool.threads += threads
        for placement, thread in zip(sized.placements, threads, strict=True):
            if not spec.in_processes:
                thread.share_device(self.placements.device_locks[placement])
        pool.loaded_at = self.clock()
        pool.load_seconds = pool.loaded_at - started
        self.sizes[served] = sized
        served.spec = spec
        served.open(pool)

    def recount(self, pool: ReplicaPool) -> None:
        """After a change to replicas that can tell what they hold."""
        for replica in pool.replicas:
            if replica.device and (held := replica.instance._held_bytes()) is not None:
                self.placements.ledger(replica.device).hold(replica, held)

    def close(self, pools: Sequence[ReplicaPool]) -> None:
        replicas = [replica for pool in pools for replica in pool.replicas]
        for pool in pools:
            try:
                pool.close()
            except BaseException:
                logger.exception("%s could not be closed cleanly", pool.name)
        for replica in replicas:
            for ledger in self.placements.ledgers.values():
                ledger.release(replica)

    def held_by(self, pools: Sequence[ReplicaPool]) -> dict[str, int]:
        """By device."""
        held: dict[str, int] = defaultdict(int)
        for pool in pools:
            for replica in pool.replicas:
                for device, ledger in list(self.placements.ledgers.items()):
                    if ledger.holds(replica):
                        held[device] += ledger.held_by(replica)
        return held

    @contextmanager
    def new_threads(self, spec: RunnerSpec) -> Iterator[list[DeviceThread]]:
        """They are stopped if the block raises."""
        threads = []
        try:
            for placement in self.placements.of(spec):
                threads.append(self.placements.new_thread(placement))
            yield threads
        except BaseException:
            for thread in threads:
                thread.stop()
            raise

    def _check_fit(self, sized: Sized, staying: Sequence[ServedModel]) -> None:
        for device, needs in sized.needs.items():
            sizes = {each.name: self._kept_for(each, device) for each in staying}
            if objection := self.placements.ledger(device).objection(needs, sizes):
                raise StartupError(f"cannot serve {sized.spec.name!r}: {objection}")

    def _kept_for(self, served: ServedModel, device: str) -> int:
        if pool := served.pool:
            return self.held_by([pool])[device]
        return sum(need.least for need in self.sizes[served].needs[device])

    def _memory_budgets(self, served: ServedModel, sized: Sized) -> dict[str, int]:
        """For each replica, by device."""
        unloaded = [each for each in self.served_models if each is not served and not each.pool and not each.is_removed]
        memory_budgets = {}
        for device, own in sized.needs.items():
            due = [self.sizes[each].needs[device] for each in unloaded if not each.is_on_demand]
            possible = [self.sizes[each].needs[device] for each in unloaded if each.is_on_demand]
            if possible and not sized.settings.on_demand:  # it will never make way, so each must fit beside it
                possible.sort(key=lambda needs: sum(need.least for need in needs))
                due.append(possible.pop())
            ledger = self.placements.ledger(device)
            kept = min(sized.kept, ledger.free // len(own))
            memory_budgets[device] = max(ledger.memory_budget(own, due, possible), kept)
        return memory_budgets

    def _add_replica(
        self,
        pool: ReplicaPool,
        sized: Sized,
        placement: Placement,
        thread: DeviceThread,
        memory_budgets: Mapping[str, int],
    ) -> Sized:
        """Returns `sized` with what has been learned."""
        spec = sized.spec
        methods = spec.methods_under(sized.settings)
        if placement.device is None:
            pool.replicas.append(Replica(spec, placement.replica, methods, thread, sized.settings, memory_budget=None))
            return sized
        ledger = self.placements.ledger(placement.device)
        memory_budget = memory_budgets[placement.device] if sized.is_known else max(0, ledger.free)
        before = machine.used_on(placement.device)
        replica = Replica(spec, placement.replica, methods, thread, sized.settings, memory_budget)
        pool.replicas.append(replica)
        held = replica.instance._held_bytes()
        if held is None:
            held = sized.need.least if sized.is_known else max(0, machine.used_on(placement.device) - before)
        ledger.hold(replica, held)
        return sized if sized.is_known else replace(sized, need=Need.exactly(held))

    def _add_workers(
        self, pool: ReplicaPool, sized: Sized, thread: DeviceThread, memory_budgets: Mapping[str, int]
    ) -> Sized:
        """As `_add_replica`, for all the replicas at once."""
        spec = sized.spec
        hosted = replace(spec, methods={}, settings=None)
        budgets = memory_budgets if sized.is_known else {}
        starts = [
            Start(hosted, sized.settings, device, thread.threads, budgets.get(device)) if device else None
            for device, _ in sized.placements
        ]
        replicas = ProcessReplicas(spec, starts, thread, sized.settings, pool.balance)
        pool.replicas.append(replicas)
        sizes = [max(ready.used_bytes, sized.need.least if sized.is_known else 0) for ready in replicas.pool.readies]
        for (device, _), size in zip(sized.placements, sizes, strict=True):
            if device:
                ledger = self.placements.ledger(device)
                ledger.hold(replicas, ledger.held_by(replicas) + size)
        return sized if sized.is_known else replace(sized, need=Need.exactly(max(sizes)))


def _model_files(spec: RunnerSpec, settings: Settings) -> ModelFiles | None:
    return None if spec.adopted is not None else spec.runnable._model_files(spec, settings)


@contextmanager
def _failing_alone(served: ServedModel) -> Iterator[None]:
    """A model that was served before this worker started does not keep the others from starting."""
    try:
        yield
    except StartupError as error:
        if not served.spec.is_reload:
            raise
        logger.error("%s could not be loaded: %s", served.name, error)
        served.fail(f"{served.name} could not be loaded: {error}")


def _stays(served: ServedModel) -> bool:
    return served.pool is not None and not served.is_on_demand


def collect_garbage() -> None:
    """For a model that is part of a cycle. If it was alive when a service froze the heap, it would never be freed."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
    machine.return_freed_memory()
    machine.empty_gpu_cache()
