"""In a worker process: the whole service as BentoML builds it, with requests that come from the server's process."""

import asyncio
import functools
import sys
from dataclasses import replace
from typing import Any

import uvicorn
import uvloop
from bentoml._internal.context import trace_context
from opentelemetry import trace
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.lifespan.on import LifespanOn

from bentobelt import machine
from bentobelt.errors import StartupError
from bentobelt.runtime.calls.loops import ServerLoop
from bentobelt.runtime.calls.threads import outlasting_threads
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.replicas.processes.channel import Ready
from bentobelt.runtime.replicas.processes.host import Host, current_call, leave
from bentobelt.runtime.telemetry.usage import Usage
from bentobelt.serving.bentoml.assembly import Assembled, gate_position, name_of
from bentobelt.serving.bentoml.class_service import cores
from bentobelt.serving.bentoml.class_service.forwarding import NEXT, REQUEST_ID, is_last, wants_next
from bentobelt.serving.bentoml.class_service.gate import ClassGate
from bentobelt.serving.bentoml.class_service.routing import METRICS, front_lanes
from bentobelt.serving.http.exchange import Exchange
from bentobelt.serving.http.keys import NO_KEY, Key
from bentobelt.serving.lifecycle import Lifecycle

MAX_OPEN_REQUESTS = 2**15  # of one lane, with the streams, tasks and websockets that have left their slots


class WorkerGate(ClassGate):
    """The server's own has checked the key, and keeps the record."""

    def _identify(self, scope: Scope, headers: Headers, usage: Usage) -> Key:
        return NO_KEY

    def _request_id(self, scope: Scope, headers: Headers) -> str:
        return scope.get(REQUEST_ID) or super()._request_id(scope, headers)

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        pass


class SampledSpans:
    """A request that is sampled gets a span here too, for the user's code to add to."""

    def __init__(self, app: ASGIApp, spans: Any) -> None:
        self._app = app
        self._traced = spans.cls(app, **{**spans.kwargs, "server_request_hook": None})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        span = trace.get_current_span().get_span_context()
        if span.is_valid:
            trace_context.request_id = span.span_id
        await (self._traced if span.trace_flags.sampled else self._app)(scope, receive, send)


def serve(service: Assembled, host: Host, workers: int, is_main: bool) -> None:
    """Until the server closes this worker."""
    host.channel.receive()  # the start, which says nothing that the service does not
    _as_one_of(workers, service.lifecycle)
    app = service.server_app(is_main)
    _keep_inner_middleware(app)
    uvloop.run(_run(app, service.lifecycle, host))


def _as_one_of(workers: int, lifecycle: Lifecycle) -> None:
    lifecycle.is_in_worker = True
    group = lifecycle.group
    if threads := group.settings.threads:
        group.settings = group.settings.model_copy(update={"threads": max(1, threads // workers)})
    (served,) = group.served_models
    methods = served.spec.methods_under(group.settings)
    methods = {name: _for_batches(each) if each.batch else each for name, each in methods.items()}
    served.spec = replace(served.spec, methods=methods, is_in_worker=True)
    assert served.spec.shared_threads
    served.spec.shared_threads.prepare = cores.TorchThreads().fit


def _for_batches(method: Method) -> Method:
    """They come from the server's batcher and from this worker's own, and share the method's concurrency."""
    slots = asyncio.Semaphore(method.concurrency)

    @functools.wraps(method.function)
    async def run_batch(*args: Any, **kwargs: Any) -> Any:
        if call := current_call.get(None):
            cores.busy_workers.set(call.busy_workers)
        async with slots:
            return await method.function(*args, **kwargs)

    return replace(method, function=run_batch)


def _keep_inner_middleware(app: Starlette) -> None:
    """All that is outside the gate is in the server's process."""
    position = gate_position(each.cls for each in app.user_middleware)
    gate = app.user_middleware[position]
    spans = next(each for each in app.user_middleware if name_of(each) == "OpenTelemetryMiddleware")
    kind: Any = WorkerGate
    app.user_middleware[: position + 1] = [Middleware(SampledSpans, spans=spans), Middleware(kind, **gate.kwargs)]


async def _run(app: Starlette, lifecycle: Lifecycle, host: Host) -> None:
    lifespan = LifespanOn(uvicorn.Config(app, lifespan="on", log_config=None))
    await lifespan.startup()
    if lifespan.should_exit:  # uvicorn has logged why
        host.fail(StartupError("a worker could not start: the error is above"))
        leave(1)
    try:
        await lifecycle.admit()
        (served,) = lifecycle.group.served_models
        own = served.spec.methods_under(lifecycle.settings)
        spec = replace(served.spec, methods=_hosted_methods(own, lifecycle, app, lifespan.state))
        server = ServerLoop(asyncio.get_running_loop())

        def host_replica() -> None:
            thread = DeviceThread(None, machine.cores())
            thread.server = server
            host.build(spec, lifecycle.settings.model_copy(update={"concurrency": {}}), thread)
            host.serve(Ready(has_torch="torch" in sys.modules))
            thread.stop()

        await asyncio.to_thread(host_replica)
    finally:
        await lifespan.shutdown()
    leave(0)


def _hosted_methods(
    own: dict[str, Method], lifecycle: Lifecycle, app: Starlette, state: dict[str, Any]
) -> dict[str, Method]:
    async def serve_request(_: Any, scope: Scope, first: Message) -> None:
        await _serve_request(app, {**scope, "state": state.copy()}, first)

    async def users_metrics(instance: Any, text: str) -> Any:
        return await instance._users_metrics(text)

    lanes = front_lanes(own, {name for name, each in own.items() if each.batch}, lifecycle.settings.max_waiting)
    hosted = {name: each if each.batch else Method(serve_request, MAX_OPEN_REQUESTS) for name, each in lanes.items()}
    for name, each in hosted.items():
        if each.batch:  # a batch that is sent ahead waits for the one before
            hosted[name] = replace(each, concurrency=each.concurrency + 1)
    return hosted | {METRICS: Method(users_metrics, lifecycle.settings.max_waiting)}


async def _serve_request(app: Starlette, scope: Scope, first: Message) -> None:
    call = current_call.get()
    unread = [first]
    head: list[Message] = []  # that waits to be sent with its body

    async def receive() -> Message:
        message = unread.pop() if unread else await call.feeds.get()
        if message["type"].endswith(".disconnect"):
            call.feeds.put_nowait(message)  # for whoever asks next
        elif wants_next(message):
            call.send(NEXT)
        return message

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start" and "content-length" in Headers(scope=message):
            head.append(message)
            return
        call.send([*head, message])
        head.clear()
        if is_last(message):
            call.feeds.put_nowait({"type": "http.disconnect"})
        await call.room()

    async with outlasting_threads():  # or the server would take this worker for free
        await app(scope, receive, send)
