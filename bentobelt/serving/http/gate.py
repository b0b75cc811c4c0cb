"""The middleware in front of every route: keys, limits, deadlines, disconnects, and one log line a request."""

import functools
import re
import secrets
import time
from contextlib import closing

import anyio
from anyio.abc import TaskGroup
from opentelemetry.trace import Tracer
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bentobelt.errors import BentobeltError, TimedOut
from bentobelt.runtime.calls import caller
from bentobelt.runtime.telemetry import tracing
from bentobelt.runtime.telemetry.usage import Usage
from bentobelt.serving.bentoml import supervisor
from bentobelt.serving.bentoml.paths import Paths, route_path
from bentobelt.serving.http import access_log, metrics, replies
from bentobelt.serving.http import exchange as exchanges
from bentobelt.serving.http.bodies import Body, BodyLimits
from bentobelt.serving.http.exchange import Exchange
from bentobelt.serving.http.keys import Key, Keys
from bentobelt.serving.lifecycle import Lifecycle

REQUEST_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # that a caller may choose


class Gate:
    ALWAYS_LOGS = True  # beside BentoML's access log too

    def __init__(
        self,
        app: ASGIApp,
        lifecycle: Lifecycle,
        paths: Paths,
        tracer: Tracer,
        asks_for_keys: bool,
        has_access_log: bool,
    ) -> None:
        self._app = app
        self._lifecycle = lifecycle
        self._paths = paths
        self._tracer = tracer
        self._settings = lifecycle.settings
        self._bodies = BodyLimits(self._settings)
        self._keys = Keys(self._settings, asks_for_keys)
        tells_more = self._settings.api_keys or self._settings.named_keys or self._settings.log_format == "json"
        self._logs_requests = self.ALWAYS_LOGS or bool(tells_more) or not has_access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, functools.partial(_give_up_on_failure, send))
        elif scope["type"] == "websocket":
            await self._admit_websocket(scope, receive, send)
        elif scope["method"] in ("GET", "HEAD") and self._paths.open.fullmatch(route_path(scope)):
            await self._app(scope, receive, send)
        else:
            await self._guard(scope, receive, send)

    async def _admit_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._identify(scope, Headers(scope=scope), Usage())
            await self._lifecycle.admit()
        except BentobeltError:
            await send({"type": "websocket.close"})
        else:
            await self._app(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        """However the request ends, its reply is concluded and it is recorded."""
        headers = Headers(scope=scope)
        exchange = Exchange(scope, send, self._request_id(scope, headers), self._bodies.check_json)
        exchange.awaits_endpoint = scope["method"] == "POST" and route_path(scope) in self._paths.methods
        exchanges.current.set(exchange)
        tracing.tracer.set(self._tracer)
        replies.request_id.set(exchange.id)
        try:
            with self._lifecycle.in_progress(exchange):
                async with anyio.create_task_group() as tasks:
                    with exchange.cancel_scope:
                        try:
                            await self._serve(scope, receive, headers, exchange, tasks)
                        except ClientDisconnect:
                            exchange.abort(None)
                        except Exception as error:
                            exchange.error = exchange.error or error
                    tasks.cancel_scope.cancel()
                await exchange.conclude()
        except anyio.get_cancelled_exc_class():  # by BentoML, which answers for it
            exchange.status = exchange.status or TimedOut.status
            await exchange.close_stream()
            raise
        finally:
            exchange.is_replied.set()
            self._record(scope, exchange)

    async def _serve(
        self, scope: Scope, receive: Receive, headers: Headers, exchange: Exchange, tasks: TaskGroup
    ) -> None:
        exchange.key = self._identify(scope, headers, exchange.usage)
        timeout = self._settings.timeout_s
        with self._bodies.within(scope["path"], headers, receive) as limited, closing(Body(headers)) as body:
            with anyio.move_on_after(timeout) as deadline:
                await body.fill(limited)
            if deadline.cancelled_caught:
                raise TimedOut(f"the request's body did not arrive within {timeout:g} s (timeout_s)")
            await self._bodies.check_json(body.in_memory)

            async def replay() -> Message:
                """The disconnect is for `_watch` to receive."""
                if body.is_read:
                    await anyio.sleep_forever()
                return await body.receive()

            tasks.start_soon(self._watch, receive, exchange)
            await self._admit(scope, exchange)
            await self._app(scope, replay, exchange.send)

    async def _admit(self, scope: Scope, exchange: Exchange) -> None:
        if route_path(scope) not in self._paths.polled:
            await self._lifecycle.admit()
        if exchange.key.limit and scope["method"] == "POST":
            exchange.key.limit.admit()

    def _request_id(self, scope: Scope, headers: Headers) -> str:
        given = headers.get("x-request-id", "")
        return given if REQUEST_ID.fullmatch(given) else secrets.token_hex(8)

    def _identify(self, scope: Scope, headers: Headers, usage: Usage) -> Key:
        """And let the methods that the request calls know."""
        key = self._keys.borne_by(headers)
        usage.limit = key.limit
        caller.key_name.set(key.name)
        caller.usage.set(usage)
        return key

    async def _watch(self, receive: Receive, exchange: Exchange) -> None:
        """Cancel the work when the client leaves, or when nothing has been sent for too long."""
        timeout = self._settings.timeout_s
        while True:
            seconds_left = exchange.last_sent + timeout - time.monotonic()
            if seconds_left <= 0:
                exchange.abort(TimedOut(f"nothing could be sent for {timeout:g} s (timeout_s)"))
                return
            with anyio.move_on_after(seconds_left):
                message = await receive()
                if message["type"] == "http.disconnect":
                    if not exchange.finished:
                        exchange.abort(None)
                    return

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        path = route_path(scope)
        route = path if path in self._paths.labels else "other"
        if path not in self._paths.polled:
            access_log.record(exchange, scope["method"], path, route, self._logs_requests)
        if exchange.timings:
            for stage, stage_seconds in exchange.timings.seconds.items():
                metrics.STAGES.labels(route, stage).observe(stage_seconds)


async def _give_up_on_failure(send: Send, message: Message) -> None:
    await send(message)
    if message["type"] == "lifespan.startup.failed":
        supervisor.give_up()
