"""The calls that wait for a worker, in one queue for each method, and those that each worker has."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bentobelt.errors import InvalidRequest, brief
from bentobelt.runtime.calls.call import Call
from bentobelt.runtime.calls.lanes import queue_full
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.replicas.processes.choice import Load, choose
from bentobelt.runtime.replicas.processes.pickling import Parts, dumps
from bentobelt.runtime.replicas.processes.worker import RemoteCall, Worker
from bentobelt.runtime.telemetry.meters import Meter


@dataclass(eq=False)
class _Job:
    name: str
    remote: RemoteCall
    meter: Meter | None
    worker: Worker | None = None  # from when it is sent
    load: Load = field(default_factory=Load)  # that worker's
    holds_slot: bool = False
    feeds: list[Parts] = field(default_factory=list)  # that came while it waited


class Queues:
    """From any thread. `methods` have the concurrency of one worker."""

    def __init__(self, name: str, methods: Mapping[str, Method], threads: int, max_waiting: int, in_turn: bool) -> None:
        self._name = name
        self._methods = methods
        self._threads = threads
        self._max_waiting = max_waiting
        self._in_turn = in_turn
        self._lock = threading.RLock()  # the collector can cancel a call at any moment, by closing its stream
        self._loads: dict[Worker, Load] = {}  # the one that was last given a call is last
        self._keeps_to_one = False
        self._waiting: dict[str, OrderedDict[_Job, None]] = {name: OrderedDict() for name in methods}
        self._jobs: dict[Call, _Job] = {}

    def add(self, worker: Worker) -> None:
        with self._lock:
            self._loads[worker] = Load()
            # Two that took turns at one caller's calls would each run beside the other's spinning threads.
            self._keeps_to_one = worker.started.result().has_torch and not self._in_turn
            self._dispatch()

    def remove(self, worker: Worker) -> None:
        with self._lock:
            self._loads.pop(worker, None)
            self._dispatch()

    def waiting(self, name: str) -> int:
        return len(self._waiting[name])

    def running(self, name: str, worker: Worker) -> int:
        return sum(job.name == name and job.worker is worker for job in list(self._jobs.values()))

    def submit(self, name: str, call: Call, meter: Meter | None) -> None:
        try:
            job = _Job(name, RemoteCall(name, call, self._busy_workers()), meter)
        except Exception as error:
            problem = f"the arguments of {self._name}.{name} cannot be sent to a worker process: {brief(error)}"
            raise InvalidRequest(problem) from error
        job.remote.on_end = lambda: self._end(job)
        if meter and call.method.streams:
            job.remote.on_item = meter.item_timer(call.created)
        with self._lock:
            if self.waiting(name) >= self._max_waiting:
                raise queue_full(f"{self._name}.{name}", self._max_waiting)
            self._jobs[call] = job
            self._waiting[name][job] = None
            self._dispatch()
        call.on_cancel(lambda: self._cancel(job))

    def feed(self, call: Call, item: Any) -> None:
        """Further input, which the method finds in its call's `feeds`."""
        parts = dumps(item)
        with self._lock:
            job = self._jobs.get(call)
            if job and job.worker:
                job.worker.feed(job.remote, parts)
            elif job:
                job.feeds.append(parts)

    def free_slot(self, call: Call) -> None:
        """Before its end, for a call that has only its reply left to send."""
        with self._lock:
            if job := self._jobs.get(call):
                self._free_slot(job)
                self._dispatch()

    def _busy_workers(self) -> int:
        """How many workers will be busy once one more call has been sent."""
        loads = list(self._loads.values())
        return max(1, min(len(loads), 1 + sum(load.slots.total() > 0 for load in loads)))

    def _dispatch(self) -> None:
        """The oldest first, among those at the head of a queue for which a worker has room."""
        while choice := self._next():
            job, worker = choice
            if self._waiting[job.name].pop(job, job) is None:  # or else it was cancelled just now
                self._send(job, worker)

    def _next(self) -> tuple[_Job, Worker] | None:
        heads = [next(iter(queue)) for queue in self._waiting.values() if queue]
        workers = {load: worker for worker, load in self._loads.items() if worker.is_up} if heads else {}
        loads = list(reversed(workers) if self._keeps_to_one else workers)
        for job in sorted(heads, key=lambda job: job.remote.number):
            method = self._methods[job.name]
            if load := choose(loads, job.name, method, self._threads, self.waiting(job.name), self._in_turn):
                return job, workers[load]
        return None

    def _send(self, job: _Job, worker: Worker) -> None:
        job.worker = worker
        job.load = self._loads[worker] = self._loads.pop(worker)
        job.holds_slot = True
        job.load.calls += 1
        job.load.slots[job.name] += 1
        job.load.threads[self._methods[job.name].shares_threads] += 1
        call = job.remote.call
        if job.meter:
            job.meter.began(call.created)
        if call.trace:
            call.trace.begin()
        worker.begin(job.remote)
        while job.feeds:
            worker.feed(job.remote, job.feeds.pop(0))

    def _cancel(self, job: _Job) -> None:
        with self._lock:
            if job.worker:
                job.worker.cancel(job.remote)
            else:
                self._waiting[job.name].pop(job, None)
                self._forget(job)

    def _end(self, job: _Job) -> None:
        with self._lock:
            self._free_slot(job)
            job.load.calls -= 1
            if self._methods[job.name].shares_threads == "after_reply":
                job.load.threads["after_reply"] -= 1
            self._forget(job)
            self._dispatch()

    def _free_slot(self, job: _Job) -> None:
        if job.holds_slot:
            job.holds_slot = False
            job.load.slots[job.name] -= 1
            if self._methods[job.name].shares_threads == "before_reply":
                job.load.threads["before_reply"] -= 1

    def _forget(self, job: _Job) -> None:
        self._jobs.pop(job.remote.call, None)
        job.remote.on_end = None  # a cycle, which would keep the arguments
