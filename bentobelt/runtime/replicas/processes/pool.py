"""A model's worker processes. One that ends is started again."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait

from bentobelt.runtime.calls.loops import WorkerCommand
from bentobelt.runtime.replicas.processes.channel import Ready
from bentobelt.runtime.replicas.processes.pickling import Parts
from bentobelt.runtime.replicas.processes.queues import Queues
from bentobelt.runtime.replicas.processes.worker import Worker

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.5  # after a start that has failed. It doubles
MAX_PAUSE_SECONDS = 30


class WorkerPool:
    """It stands in for the instance, in the server's process."""

    def __init__(self, name: str, command: WorkerCommand, starts: Sequence[Parts], queues: Queues) -> None:
        """Returns when every worker is up, or raises why one is not."""
        self.queues = queues
        self._name = name
        self._command = command
        self._starts = starts
        self._closed = threading.Event()
        self._lock = threading.Lock()  # so that none is started after the close
        self._failures: dict[int, str] = {}  # of each worker whose last start has failed
        self.on_change: Callable[[], object] = lambda: None
        self.workers = [self._new_worker(index) for index in range(len(starts))]
        try:
            done, _ = wait([worker.started for worker in self.workers], return_when=FIRST_EXCEPTION)
            for started in done:
                started.result()
        except BaseException:
            self.close(seconds=5)
            raise
        self.readies: list[Ready] = [worker.started.result() for worker in self.workers]
        self.precision = self.readies[0].precision
        for index, worker in enumerate(self.workers):
            queues.add(worker)
            threading.Thread(target=self._keep_up, args=(index,), name="bentobelt-restarts", daemon=True).start()

    @property
    def trouble(self) -> str | None:
        """Why no worker is up, if none can be expected soon."""
        failures = list(self._failures.values())
        return f"no worker can be started: {failures[0]}" if len(failures) == len(self.workers) else None

    def close(self, seconds: float) -> None:
        """Each has that long for its shutdown hooks."""
        with self._lock:
            self._closed.set()
        for worker in self.workers:
            worker.ask_to_close()
        for worker in self.workers:
            worker.wait(seconds)

    def _new_worker(self, index: int) -> Worker:
        return Worker(f"worker {index + 1} of {self._name}", self._command(index + 1), self._starts[index])

    def _keep_up(self, index: int) -> None:
        while True:
            worker = self.workers[index]
            cause = worker.ended.result()
            self.queues.remove(worker)
            if self._closed.is_set():
                return
            logger.error("The %s is started again: %s", worker.name, cause)
            self._restart(index)

    def _restart(self, index: int) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            with self._lock:
                if self._closed.is_set():
                    return
                worker = self.workers[index] = self._new_worker(index)
            error = worker.started.exception()
            if error is None or self._closed.is_set():
                break
            logger.error("The %s could not start, and is tried again in %g s", worker.name, pause, exc_info=error)
            self._failures[index] = type(error).__name__
            self.on_change()
            worker.wait(0)
            self._closed.wait(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        self._failures.pop(index, None)
        self.queues.add(worker)
        self.on_change()
