"""In the server's process: passing a request to a worker as ASGI messages, and its reply back."""

import asyncio
from collections.abc import Callable, Mapping, Set
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bentobelt.errors import BentobeltError
from bentobelt.runtime.calls.call import END, Call
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.replicas.processes.queues import Queues
from bentobelt.runtime.replicas.processes.replicas import ProcessReplicas
from bentobelt.runtime.telemetry.meters import Meter
from bentobelt.runtime.telemetry.tracing import CallTrace
from bentobelt.serving.bentoml.class_service.routing import OTHER
from bentobelt.serving.bentoml.paths import route_path
from bentobelt.serving.http import exchange as exchanges
from bentobelt.serving.http import replies
from bentobelt.serving.http.bodies import Body
from bentobelt.serving.lifecycle import Lifecycle

NEXT = "next"  # from a worker, which has taken a message and can take another
REQUEST_ID = "bentobelt.request_id"  # in the scope that a worker gets
SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "client", "server", "subprotocols"),
    *("path", "raw_path", "root_path", "query_string", "headers"),
)
EXTENSIONS = ("tls", "websocket.http.response")
MAX_BATCHED_BYTES = 2**18  # parsing larger bodies for all the workers would hold them back


@dataclass(frozen=True)
class Target:
    """Where a POST to a method's route goes."""

    name: str
    lane: str
    is_batched_here: bool = False
    streams: bool = False
    cancellable: bool = False


@dataclass(frozen=True)
class Routes:
    """By whole paths."""

    targets: Mapping[str, Target]
    own: Set[str]  # that this process answers
    probes: Set[str]  # which it answers until a worker can


class Forwarding:
    def __init__(self, app: ASGIApp, lifecycle: Lifecycle, served: ServedModel, routes: Routes) -> None:
        self._app = app
        self._lifecycle = lifecycle
        self._served = served
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        path = route_path(scope)
        target = self._routes.targets.get(path) if scope.get("method") == "POST" else None
        if target:
            await self._call_method(target, scope, receive, send)
        elif scope["type"] == "http" and self._is_own(path):
            await self._app(scope, receive, send)
        elif exchanges.current.get():
            await self._forward(OTHER, scope, receive, send)
        else:
            await self._forward_unguarded(scope, receive, send)

    def _is_own(self, path: str) -> bool:
        return path in self._routes.own or (path in self._routes.probes and not self._lifecycle.ready)

    async def _call_method(self, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        """Its whole body comes first, so that no worker is kept for a slow upload."""
        headers = Headers(scope=scope)
        length = headers.get("content-length", "")
        if target.is_batched_here and length.isdigit() and int(length) <= MAX_BATCHED_BYTES:
            await self._app(scope, receive, send)
            return
        exchange = exchanges.current.get()
        with closing(Body(headers)) as body:
            await body.fill(receive)
            if target.cancellable and exchange and exchange.cancel_if_client_leaves:
                exchange.cancel_if_client_leaves()

            async def replay() -> Message:
                return await (receive() if body.is_read else body.receive())

            try:
                await self._forward(target.lane, scope, replay, send, target)
            except BentobeltError as error:
                Meter(self._served.name, target.name).error(error)
                raise

    async def _forward_unguarded(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A websocket, or a page that needs no key. The gate concludes neither."""
        try:
            await self._lifecycle.admit()
            await self._forward(OTHER, scope, receive, send)
        except BentobeltError as error:
            if scope["type"] == "http":
                await replies.error_response(error)(scope, receive, send)
            else:
                await send({"type": "websocket.close", "code": 1011})

    async def _forward(
        self, lane: str, scope: Scope, receive: Receive, send: Send, target: Target | None = None
    ) -> None:
        first = await receive()
        trace = CallTrace.if_traced(f"{self._served.name}.{target.name}") if target else None
        call = Call(self._served.spec.methods[lane], (_sendable(scope), first), {}, trace)
        time_item = (
            Meter(self._served.name, target.name).item_timer(call.created) if target and target.streams else None
        )
        with self._served.lease(is_counted=target is not None) as lease:
            replicas = lease.wait().pick()
            assert isinstance(replicas, ProcessReplicas)
            try:
                replicas.submit(lane, call)
                call.args = ()
                await _relay(call, replicas.pool.queues, wants_next(first), receive, send, time_item)
            finally:
                call.cancel()
                replicas.forget(call)
                if trace:
                    trace.end(None)


def wants_next(message: Message) -> bool:
    """Whether the message after it waits to be asked for. After a whole body, only a disconnect can come."""
    return bool(message.get("more_body")) or message["type"] in ("websocket.connect", "websocket.receive")


async def _relay(
    call: Call, queues: Queues, waits: bool, receive: Receive, send: Send, time_item: Callable[[], None] | None
) -> None:
    """Until the worker's app has returned, which is after the reply's background tasks."""
    asked = asyncio.Semaphore(0)

    async def feed(waits: bool) -> None:
        while True:
            if waits:
                await asked.acquire()
            message = await receive()
            queues.feed(call, message)
            if message["type"].endswith(".disconnect"):
                return
            waits = wants_next(message)

    feeding = asyncio.create_task(feed(waits))
    try:
        while (item := await call.async_read()) is not END:
            if item == NEXT:
                asked.release()
                continue
            for message in item or ():
                if message["type"] in ("http.response.start", "websocket.accept"):
                    queues.free_slot(call)
                elif time_item and message.get("more_body"):
                    time_item()
                if is_last(message):
                    feeding.cancel()
                await send(message)
    finally:
        feeding.cancel()


def is_last(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def _sendable(scope: Scope) -> dict[str, Any]:
    extensions = {name: value for name, value in (scope.get("extensions") or {}).items() if name in EXTENSIONS}
    sendable = {key: scope[key] for key in SCOPE_KEYS if key in scope}
    return sendable | {"extensions": extensions, REQUEST_ID: replies.request_id.get()}
