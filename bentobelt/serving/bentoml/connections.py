"""The connections under the requests: deadlines while none is in progress, and a stop that resets none.

BentoML builds uvicorn's server itself, and passes on few of its options. So we set ours at start-up, before it listens.
"""

import asyncio
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20  # of a request's line and headers
BENTOML_KEEP_ALIVE = 5  # seconds. httpx keeps a connection just as long, so it could send as the server closes
GRACE_SECONDS = 1  # for what is already on its way, in either direction


class Connection(HttpToolsProtocol):
    """Closed once it has gone for `timeout` seconds with no request in progress. The gate watches those that are."""

    def __init__(self, owner: "Connections", **options: Any) -> None:
        super().__init__(**options)
        self.busy = False
        self._owner = owner
        self._application = self.app
        self.app = self._serve
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = None  # while a head is being read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_in(self._owner.timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._cancel_timer()
        super().on_headers_complete()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        finished = False

        async def send_and_note(message: Message) -> None:
            nonlocal finished
            if message["type"] == "http.response.start" and self._owner.stopping:
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)
            finished = message["type"] == "http.response.body" and not message.get("more_body")

        self.busy = True
        try:
            await self._application(scope, receive, send_and_note)
        finally:
            if self.cycle.scope is scope and self in self.connections:  # else the next request has come, or none can
                self.busy = False
                self._close_in(self._owner.timeout if finished else GRACE_SECONDS)

    def _close_in(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(seconds, self._expire, self.transport.get_write_buffer_size())

    def _expire(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent:
            self.transport.close()
        elif unsent < unsent_before:  # its client is still reading
            self._close_in(self._owner.timeout)
        else:
            self.transport.abort()  # closing would wait for ever to send the rest

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


class Connections:
    """All the connections of one uvicorn server."""

    def __init__(self, server: uvicorn.Server, timeout: float) -> None:
        self.timeout = timeout
        self.stopping = False
        self._server = server
        config: Any = server.config
        config.http_protocol_class = partial(Connection, self)
        if config.timeout_keep_alive == BENTOML_KEEP_ALIVE:
            config.timeout_keep_alive = timeout

    @classmethod
    def of_this_process(cls, timeout: float) -> "Connections | None":
        """uvicorn's server is whatever handles SIGTERM. There is none under Ray, whose proxy has the connections."""
        server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
        if not isinstance(server, uvicorn.Server) or server.started:
            return None
        if server.config.http_protocol_class is not HttpToolsProtocol:
            return None
        return cls(server, timeout)

    async def wind_down(self, is_only_listener: bool) -> None:
        """Take no more connections, and give those that are open the time to be told so with a reply."""
        self.stopping = True
        if is_only_listener:
            await self._stop_listening()
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                while self._any_idle():
                    await asyncio.sleep(0.02)

    def abort(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    def _any_idle(self) -> bool:
        connections = self._server.server_state.connections
        return any(isinstance(each, Connection) and not each.busy for each in connections)

    async def _stop_listening(self) -> None:
        """BentoML's supervisor holds the socket too. Closing ours would leave callers in its backlog, to be reset."""
        for server in getattr(self._server, "servers", ()):
            copies = [socket.fromfd(each.fileno(), each.family, each.type) for each in server.sockets]
            server.close()
            for listener in copies:
                with listener:
                    for accepted in _shut(listener):
                        await self._adopt(accepted)

    async def _adopt(self, accepted: socket.socket) -> None:
        server = self._server
        options = {"config": server.config, "server_state": server.server_state, "app_state": server.lifespan.state}
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self, **options), accepted, ssl=server.config.ssl
            )


def _shut(listener: socket.socket) -> list[socket.socket]:
    """Have the kernel refuse new callers, until a worker listens again. Returns those who were in the backlog."""
    if listener.family == socket.AF_UNIX:  # which could never listen again
        return []
    backlog = []
    listener.setblocking(False)
    with suppress(OSError):
        while True:
            backlog.append(listener.accept()[0])
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RD)
    return backlog
