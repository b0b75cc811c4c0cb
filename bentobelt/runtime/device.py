"""The thread that owns a device. Its work is tasks on an event loop of its own, which take turns."""

import asyncio
import contextvars
import logging
import math
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from bentobelt.errors import StartupError, brief
from bentobelt.runtime.call import Waiter, wake
from bentobelt.runtime.pacing import Pacing

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)
T = TypeVar("T")
STOP_SECONDS = 5


def claim_device(device: "torch.device", threads: int) -> None:
    """For the calling thread."""
    import torch  # here, so that the supervisor of `bentoml serve` does without it

    torch.get_num_threads()  # torch sets a thread's count on first use, from a global: get that over with
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)  # for good: streams that take turns would undo each other's no_grad
    # MKL picks its vector functions at their first use. If two threads share that, one can get rough ones, off by 1e-4.
    torch.ones(1).sqrt()
    if device.type == "cuda":
        torch.cuda.set_device(device)


class DeviceThread:
    """Raises StartupError if the device cannot be used."""

    def __init__(self, device: "torch.device", threads: int, target_gap: float = math.inf) -> None:
        self.device = device
        self.threads = threads  # that torch may use from this one
        self.loop = asyncio.new_event_loop()
        self.pacing = Pacing(target_gap)
        self._tasks: set[asyncio.Task[None]] = set()
        self._deferred: list[Waiter] = []
        self._pinged_at: float | None = None  # while the thread owes an answer
        self._building = False
        self._thread = threading.Thread(target=self._main, name=f"bentobelt-{device}", daemon=True)
        self._thread.start()
        try:
            self.build(lambda: claim_device(device, threads))
        except Exception as error:
            self.stop()
            raise StartupError(f"cannot use the device {device}: {brief(error)}") from error

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the loop has closed, and the replica's callers are told so
            self.loop.call_soon_threadsafe(function, *args, context=contextvars.Context())

    def spawn(self, work: Coroutine[Any, Any, None], context: contextvars.Context | None = None) -> None:
        """From this thread."""
        task = self.loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def build(self, function: Callable[[], T]) -> T:
        """Run something on this thread that may take any time, and wait for it."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        self._building = True
        try:
            self.post(run)
            while not wait([result], timeout=1).done:
                if not self.alive and not result.done():
                    raise StartupError(f"the thread of {self.device} has died")
            return result.result()
        finally:
            self._building = False
            self._pinged_at = None

    def wake_soon(self, waiter: Waiter | None) -> None:
        """Wake it with the others that this turn has for their event loop."""
        if waiter is not None:
            if not self._deferred:
                self.loop.call_soon(self._flush)
            self._deferred.append(waiter)

    async def turn(self) -> None:
        """Let every other task have its turn, before work that will keep the thread."""
        await asyncio.sleep(0)
        self._flush()

    def silence(self, now: float) -> float:
        """For how long the thread has not answered this question."""
        pinged_at = self._pinged_at
        if pinged_at is None:
            self._pinged_at = now
            self.post(self._answer_ping)
            return 0
        if self._building:
            return 0
        return now - pinged_at

    def stop(self) -> None:
        """Tasks are cancelled, so their `finally` clauses run. A stuck thread is left behind."""
        self.post(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join(STOP_SECONDS)

    def _answer_ping(self) -> None:
        self._pinged_at = None

    def _reap(self, task: asyncio.Task[None]) -> None:
        """Lanes catch all that a method raises. A lane that fails all the same must not pass for health."""
        self._tasks.discard(task)
        if task.cancelled():
            return
        error = task.exception()
        if error:
            logger.error("The thread of %s is stopping", self.device, exc_info=error)
            self.loop.stop()

    def _flush(self) -> None:
        waiters = self._deferred
        self._deferred = []
        wake(waiters)

    def _run_until_stopped(self) -> None:
        while True:
            # asyncio lets these out of the loop when a method's own task raises them. Whoever awaits it gets them too.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
                return

    def _main(self) -> None:
        try:
            self._run_until_stopped()
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                self.loop.run_until_complete(asyncio.wait(self._tasks, timeout=STOP_SECONDS))
        except BaseException:
            logger.exception("The thread of %s has died", self.device)
        finally:
            self._flush()
            self.loop.close()
