"""A service's start and end: loading in the background, stopping for good if that fails, and draining."""

import asyncio
import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from bentobelt import machine
from bentobelt.errors import StartupError, Unavailable
from bentobelt.runtime.calls.loops import ServerLoop, WorkerCommand
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.serving.bentoml import supervisor
from bentobelt.serving.bentoml.connections import Connections
from bentobelt.serving.http.exchange import FAREWELL_SECONDS, Exchange

logger = logging.getLogger(__name__)

NOT_LOADED = "the model could not be loaded"
STOPPING = "the server is stopping"


class Lifecycle:
    def __init__(self, group: RunnerGroup, is_only_worker: bool) -> None:
        self.group = group
        self.settings = group.settings
        self.against_changes: str | None = None  # why its models cannot be changed while it serves
        if not is_only_worker:
            self.against_changes = "it has several workers, and a change would reach only one"
        self.is_only_worker = is_only_worker
        self.worker_command: WorkerCommand | None = None
        self.is_in_worker = False  # behind the server's process, which has the connections and decides when to stop
        self.admits_while_draining = False
        self._exchanges: set[Exchange] = set()
        self._loaded: asyncio.Event | None = None
        self._refusal: str | None = None  # why no request is admitted
        self._connections: Connections | None = None
        self._draining: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        """No server has started it."""
        return self._loaded is None

    @property
    def loading(self) -> bool:
        return self._loaded is None or not self._loaded.is_set()

    @property
    def ready(self) -> bool:
        return not self.loading and not self._refusal and self.group.ready

    @property
    def alive(self) -> bool:
        return self.group.whole and self._refusal != NOT_LOADED

    def start(self) -> None:
        """Returns at once, so that the probes answer while the model loads."""
        loop = asyncio.get_running_loop()
        self._refusal = None
        self._loaded = asyncio.Event()
        # A step takes the GIL a few times, and waits this long for a busy thread each time.
        sys.setswitchinterval(0.001)
        threading.Thread(target=self._load, args=(loop, self._loaded), name="bentobelt-loading", daemon=True).start()
        if threading.current_thread() is threading.main_thread() and not self.is_in_worker:
            self._connections = Connections.of_this_process(self.settings.timeout_s)
            self._drain_on_sigterm(loop)
        if self._connections:
            supervisor.follow()

    @contextmanager
    def in_progress(self, exchange: Exchange) -> Iterator[None]:
        """So that the end of a drain can abort it."""
        self._exchanges.add(exchange)
        try:
            yield
        finally:
            self._exchanges.discard(exchange)

    async def admit(self) -> None:
        """A request that comes early waits for the model."""
        if self._loaded and not self._loaded.is_set():
            if len(self._exchanges) > self.settings.max_waiting:
                raise Unavailable("the model is still loading")
            await self._loaded.wait()
        if self._refusal and not (self._refusal == STOPPING and self.admits_while_draining):
            raise Unavailable(self._refusal)

    def _load(self, loop: asyncio.AbstractEventLoop, loaded: asyncio.Event) -> None:
        names = ", ".join(
            served.name + (" (on demand)" if served.is_on_demand else "") for served in self.group.served_models
        )
        level = logging.DEBUG if self.is_in_worker else logging.INFO
        try:
            logger.log(level, "Loading: %s", names)
            with machine.seldom_collecting():
                self.group.start(ServerLoop(loop, self.worker_command))
            gc.collect()
            gc.freeze()  # a full collection over all that torch imports would hold up every stream
            if not (self.settings.api_keys or self.settings.named_keys):
                logger.log(level, "Requests need no key, since neither api_keys nor named_keys is set")
            logger.log(level, "Ready: %s", names)
        except BaseException as error:
            self._refusal = NOT_LOADED
            if self._draining is None:  # or else the signal has reached a worker that was still importing
                self._give_up(error)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(loaded.set)

    def _give_up(self, error: BaseException) -> None:
        if isinstance(error, StartupError) and self.settings.log_format == "json":
            logger.error("%s", error)
        elif isinstance(error, StartupError):
            print(f"bentobelt: {error}", file=sys.stderr, flush=True)
        else:
            logger.error("The model could not be loaded", exc_info=error)
        supervisor.give_up()

    def _drain_on_sigterm(self, loop: asyncio.AbstractEventLoop) -> None:
        servers_handler = signal.getsignal(signal.SIGTERM)
        if not callable(servers_handler):
            return

        def stop_server() -> None:
            servers_handler(signal.SIGTERM, None)

        def start_draining() -> None:
            if self._draining is None:
                self._draining = loop.create_task(self._drain(stop_server))

        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(start_draining))

    async def _drain(self, stop_server: Callable[[], object]) -> None:
        """The server stops as soon as its last connection has closed, and this task with it."""
        self._refusal = self._refusal or STOPPING
        grace = self.settings.drain_s
        deadline = anyio.current_time() + grace
        try:
            if self._connections:
                is_only_listener = self.is_only_worker and supervisor.is_expected()
                await self._connections.wind_down(is_only_listener)
        finally:
            stop_server()
        await anyio.sleep_until(deadline)
        for exchange in list(self._exchanges):
            exchange.abort(Unavailable(f"the server is stopping, and its {grace:g} s of grace are over"))
        await anyio.sleep(2 * FAREWELL_SECONDS)
        if self._connections:
            self._connections.abort()
