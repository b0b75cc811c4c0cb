"""A model's worker processes as one replica, whose lanes they share."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bentobelt.errors import StartupError, brief
from bentobelt.runtime.calls.batched import BatchedLane
from bentobelt.runtime.calls.call import Call
from bentobelt.runtime.calls.lanes import Lane
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.replicas.processes.channel import Start
from bentobelt.runtime.replicas.processes.pickling import dumps
from bentobelt.runtime.replicas.processes.pool import WorkerPool
from bentobelt.runtime.replicas.processes.queues import Queues
from bentobelt.runtime.replicas.processes.spawning import plain_command
from bentobelt.runtime.replicas.replica import Replica, method_of
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.runtime.telemetry.meters import Meter
from bentobelt.settings import Settings


class WorkerLane:
    def __init__(self, name: str, queues: Queues, meter: Meter) -> None:
        self._name = name
        self._queues = queues
        self._meter = meter

    def submit(self, call: Call) -> None:
        self._queues.submit(self._name, call, self._meter)

    def status(self) -> dict[str, Any]:
        return {"running": 0, "waiting": {"slots": self._queues.waiting(self._name)}}

    def close(self) -> None:
        """It has nothing of its own."""


class ProcessReplicas(Replica):
    """`starts` has one for each worker: None for a plain class, which its service builds."""

    def __init__(
        self,
        spec: RunnerSpec,
        starts: Sequence[Start | None],
        thread: DeviceThread,
        settings: Settings,
        balance: Balance | None,
    ) -> None:
        try:
            pickled = [dumps(start) for start in starts]
        except Exception as error:
            raise StartupError(f"{spec.name} cannot be sent to a worker process: {brief(error)}") from error
        methods = spec.methods_under(settings)
        threads = spec.shared_threads.count if spec.shared_threads else 0
        max_waiting = settings.max_waiting * len(starts)
        queues = Queues(spec.name, methods, threads, max_waiting, in_turn=balance == "round_robin")
        command = (thread.server and thread.server.worker_command) or plain_command
        self.pool = WorkerPool(spec.name, command, pickled, queues)
        self._methods = methods
        settings = settings.model_copy(update={"max_waiting": max_waiting})
        super().__init__(replace(spec, adopted=[self.pool]), 0, methods, thread, settings, memory_budget=None)
        self.pool.on_change = self._follow_pool

    @property
    def is_ready(self) -> bool:
        return not self.trouble and any(worker.is_up for worker in self.pool.workers)

    def status(self) -> list[dict[str, Any]]:
        """Rows for each worker. What waits for any of them, and what the batcher has, is counted with the first."""
        rows = []
        for index, worker in enumerate(self.pool.workers):
            own = {"replica": index, "healthy": worker.is_up, "pid": worker.process and worker.process.pid}
            for name, lane in self.lanes.items():
                if self._methods[name].self_scheduled:
                    continue
                row = lane.status() if index == 0 else {"running": 0, "waiting": {}}
                if isinstance(lane, WorkerLane):
                    row["running"] = self.pool.queues.running(name, worker)
                rows.append({"method": method_of(name), **row, **own})
            rows += [row | own for row in worker.rows if row["method"] == "step" and "step" not in self.lanes]
        return rows

    def examine(self, now: float, stuck_seconds: float) -> None:
        for worker in self.pool.workers:
            worker.examine(now, stuck_seconds)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.pool.close(self._drain_seconds)

    def _follow_pool(self) -> None:
        if trouble := self.pool.trouble:
            self._give_up(trouble)
        elif not self._broken:
            self.trouble = None

    def _open_lane(self, name: str, methods: Mapping[str, Method], meter: Meter, max_waiting: int) -> Lane:
        method = methods[name]
        if not method.batch:
            return WorkerLane(name, self.pool.queues, meter)

        @functools.wraps(method.function)
        async def run_in_worker(pool: WorkerPool, /, *args: Any, **kwargs: Any) -> Any:
            call = Call(method, args, kwargs)
            try:
                pool.queues.submit(name, call, meter=None)
                results = await call.async_read()
                await call.async_read()  # the end, by which the worker is free
                return results
            finally:
                call.cancel()

        slots = [self._thread.server or self._thread] * (method.concurrency * len(self.pool.workers))
        sent = replace(method, function=run_in_worker)
        return BatchedLane(f"{self._name}.{name}", sent, self.pool, slots, meter, max_waiting)
