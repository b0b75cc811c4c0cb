"""A service's start and end: loading in the background, stopping for good if that fails, and draining."""

import asyncio
import atexit
import gc
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType

from bentobelt.errors import StartupError, Unavailable
from bentobelt.runtime.crew import Crew
from bentobelt.runtime.exchange import Exchange
from bentobelt.settings import Settings

logger = logging.getLogger(__name__)

SUPERVISOR = "_BENTOBELT_SUPERVISOR"
NOT_LOADED = "the model could not be loaded"


def supervise() -> None:
    """In `bentoml serve` itself, which would otherwise restart a worker that cannot load, for ever."""

    def give_up(*_: object) -> None:
        atexit.register(os._exit, 1)
        signal.raise_signal(signal.SIGTERM)

    with suppress(ValueError):  # not the main thread
        signal.signal(signal.SIGUSR2, give_up)
        os.environ[SUPERVISOR] = str(os.getpid())


class Lifecycle:
    def __init__(self, crew: Crew, settings: Settings) -> None:
        self.crew, self.settings = crew, settings
        self.exchanges: set[Exchange] = set()
        self._loaded: asyncio.Event | None = None
        self._refusal: str | None = None

    @property
    def loading(self) -> bool:
        return self._loaded is None or not self._loaded.is_set()

    @property
    def ready(self) -> bool:
        return not self.loading and not self._refusal and self.crew.ready

    @property
    def alive(self) -> bool:
        return self.crew.whole and self._refusal != NOT_LOADED

    def start(self) -> None:
        """Returns at once, so that the probes answer while the model loads."""
        loop, self._refusal = asyncio.get_running_loop(), None
        self._loaded = asyncio.Event()
        logging.getLogger("bentobelt").setLevel(logging.INFO)
        # A step takes the GIL a few times, and waits this long for a busy thread each time.
        sys.setswitchinterval(0.001)
        threading.Thread(target=self._load, args=(loop, self._loaded), name="bentobelt-loading", daemon=True).start()
        before = signal.getsignal(signal.SIGTERM)

        def on_terminate(number: int, frame: FrameType | None) -> None:
            loop.call_soon_threadsafe(self._drain, loop)
            if callable(before):
                before(number, frame)

        if callable(before) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)

    async def admit(self) -> None:
        """A request that comes early waits for the model."""
        if self._loaded and not self._loaded.is_set():
            if len(self.exchanges) > self.settings.max_waiting:
                raise Unavailable("the model is still loading")
            await self._loaded.wait()
        if self._refusal:
            raise Unavailable(self._refusal)

    def _load(self, loop: asyncio.AbstractEventLoop, loaded: asyncio.Event) -> None:
        names = ", ".join(runner.name for runner in self.crew.runners)
        try:
            logger.info("Loading: %s", names)
            self.crew.start()
            gc.collect()
            gc.freeze()  # a full collection over all that torch imports would hold up every stream
            logger.info("Ready: %s", names)
        except BaseException as error:
            self._refusal = NOT_LOADED
            if isinstance(error, StartupError):
                print(f"bentobelt: {error}", file=sys.stderr, flush=True)
            else:
                logger.exception("The model could not be loaded")
            if os.environ.get(SUPERVISOR) == str(os.getppid()):
                os.kill(os.getppid(), signal.SIGUSR2)
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(loaded.set)

    def _drain(self, loop: asyncio.AbstractEventLoop) -> None:
        def time_up() -> None:
            for exchange in list(self.exchanges):
                exchange.abort(
                    Unavailable(f"the server is stopping, and its {self.settings.drain_s:g} s of grace are over")
                )

        self._refusal = self._refusal or "the server is stopping"
        loop.call_later(self.settings.drain_s, time_up)
