"""The thread that owns a replica on its device, with an event loop of its own."""

import asyncio
import inspect
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any

from bentobelt import machine
from bentobelt.errors import StartupError, brief
from bentobelt.runtime.calls.loops import ServerLoop, WorkLoop
from bentobelt.runtime.calls.pacing import Pacing
from bentobelt.serving.bentoml.device_lock import DeviceLock, LockingSelector

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)
STOP_SECONDS = 5
SETTLING_TURNS = 4  # of the loop, in which a cancelled task ends and is forgotten

_own = threading.local()


def current_thread() -> "DeviceThread | None":
    return getattr(_own, "thread", None)


def claim_device(device: "torch.device", threads: int) -> None:
    """For the calling thread."""
    import torch  # here, so that the supervisor of `bentoml serve` does without it

    _limit_torch(threads)
    torch.set_grad_enabled(False)  # for good: streams that take turns would undo each other's no_grad
    # MKL picks its vector functions at their first use. If two threads share that, one can get rough ones, off by 1e-4.
    torch.ones(1).sqrt()
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _limit_torch(threads: int) -> None:
    torch = sys.modules["torch"]
    torch.get_num_threads()  # torch sets a thread's count on first use, from a global: get that over with
    torch.set_num_threads(threads)


class DeviceThread(WorkLoop):
    """Raises StartupError if the device cannot be used. With no device, the model sees to that, and needs no torch."""

    def __init__(
        self,
        device: "torch.device | None",
        threads: int,
        pacing: Pacing | None = None,
        server: ServerLoop | None = None,
    ) -> None:
        self._selector = LockingSelector()
        super().__init__(asyncio.SelectorEventLoop(self._selector), pacing)
        self.device = device
        self.threads = threads  # that torch may use from this one
        self.server = server
        self.name = str(device or "a service")
        self._pinged_at: float | None = None  # while the thread owes an answer
        self._building = False
        self._ended = threading.Event()
        if server:
            server.start_thread(self._main)
        else:
            threading.Thread(target=self._main, daemon=True).start()
        try:
            self.build(self._claim)
        except Exception as error:
            self.stop()
            raise StartupError(f"cannot use the device {device}: {brief(error)}") from error

    @property
    def alive(self) -> bool:
        return not self._ended.is_set()

    @property
    def is_current(self) -> bool:
        return current_thread() is self

    def share_device(self, device_lock: DeviceLock) -> None:
        self._selector.device_lock = device_lock

    def stepping_aside(self) -> AbstractContextManager[None]:
        """From this thread: release the device lock meanwhile, for the others that share it."""
        return self._selector.stepping_aside()

    def settle(self, seconds: float) -> None:
        """Wait for what has been posted or cancelled so far."""

        async def pass_turns() -> None:
            for _ in range(SETTLING_TURNS):
                await asyncio.sleep(0)

        if self.alive and not self.is_current:
            wait([self.submit(pass_turns)], seconds)

    def build(self, function: Callable[[], Any]) -> Any:
        """Run something on this thread that may take any time, and wait for it."""
        result = self.submit(function)
        self._building = True
        try:
            while not wait([result], timeout=1).done:
                if not self.alive and not result.done():
                    raise StartupError(f"the thread of {self.name} has died")
            return result.result()
        finally:
            del result  # whose exception's traceback holds this frame
            self._building = False
            self._pinged_at = None

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        """From any thread. A coroutine that it returns is awaited."""
        result: Future[Any] = Future()

        async def run() -> None:
            try:
                value = function()
                result.set_result(await value if inspect.iscoroutine(value) else value)
            except BaseException as error:
                result.set_exception(error)

        self.post(lambda: self.spawn(run()))
        return result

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
        if not self.is_current:
            self._ended.wait(STOP_SECONDS)

    def _claim(self) -> None:
        if self.device:
            claim_device(self.device, self.threads)
        elif "torch" in sys.modules and self.threads != machine.cores():
            _limit_torch(self.threads)

    def _answer_ping(self) -> None:
        self._pinged_at = None

    def _fail(self, error: BaseException) -> None:
        """A lane that has failed must not pass for health."""
        logger.error("The thread of %s is stopping", self.name, exc_info=error)
        self.loop.stop()

    def _run_until_stopped(self) -> None:
        while True:
            # asyncio lets these out of the loop when a method's own task raises them. Whoever awaits it gets them too.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()
                return

    def _main(self) -> None:
        threading.current_thread().name = f"bentobelt-{self.device or 'service'}"
        _own.thread = self
        try:
            self._run_until_stopped()
            self._cancel_tasks()
            if self._tasks:
                self.loop.run_until_complete(asyncio.wait(self._tasks, timeout=STOP_SECONDS))
        except BaseException:
            logger.exception("The thread of %s has died", self.name)
        finally:
            self._flush()
            self.loop.close()
            _own.thread = None  # one that a server has lent goes on
            self._ended.set()
