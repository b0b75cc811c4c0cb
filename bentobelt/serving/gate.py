"""The middleware in front of every route: keys, limits, deadlines, disconnects, and one log line a request."""

import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Collection

import anyio
from anyio.abc import TaskGroup
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bentobelt.errors import TimedOut, Unauthorized
from bentobelt.runtime.caller import key_name
from bentobelt.serving import exchange as exchanges
from bentobelt.serving import metrics, replies
from bentobelt.serving.bodies import BodyReader
from bentobelt.serving.exchange import Exchange
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.observation import HEALTH

logger = logging.getLogger(__name__)

# Probes, and pages that hold no state. All else needs a key, if any are set.
OPEN = re.compile(r"/(livez|readyz|healthz|live|docs\.json|openapi\.json|(assets|static_content)/[\w./-]+)?")
WATCHED = ("/status", "/metrics")  # polled, so not logged; and answered while the model loads
REQUEST_ID = re.compile(r"[A-Za-z0-9_.-]{1,64}")  # that a caller may choose


class Gate:
    def __init__(self, app: ASGIApp, lifecycle: Lifecycle, routes: Collection[str], opens_health: bool) -> None:
        self._app = app
        self._lifecycle = lifecycle
        self._routes = routes
        self._opens_health = opens_health
        self._settings = lifecycle.settings
        self._bodies = BodyReader(self._settings)
        self._key_digests = [_digest(key) for key in self._settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] != "http" or self._is_open(scope):
            await self._app(scope, receive, send)
        else:
            await self._guard(scope, receive, send)

    def _is_open(self, scope: Scope) -> bool:
        if scope["method"] not in ("GET", "HEAD"):
            return False
        return OPEN.fullmatch(scope["path"]) is not None or (self._opens_health and scope["path"] == HEALTH)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        """However the request ends, its reply is concluded and it is recorded."""
        started = time.monotonic()
        headers = Headers(scope=scope)
        exchange = Exchange(scope, send, _request_id(headers))
        exchanges.current.set(exchange)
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
        finally:
            self._record(scope, exchange, time.monotonic() - started)

    async def _serve(
        self, scope: Scope, receive: Receive, headers: Headers, exchange: Exchange, tasks: TaskGroup
    ) -> None:
        key_name.set(self._authorize(headers))
        unread: list[Message] = []

        async def replay() -> Message:
            """The whole body, once. The disconnect is for `_watch` to receive."""
            while not unread:
                await anyio.sleep_forever()
            return unread.pop()

        with self._bodies.budget.account() as account:
            body = await self._bodies.read(scope["path"], headers, receive, account)
            unread.append({"type": "http.request", "body": body})
            tasks.start_soon(self._watch, receive, exchange)
            if scope["path"] not in WATCHED:
                await self._lifecycle.admit()
            await self._app(scope, replay, exchange.send)

    def _authorize(self, headers: Headers) -> str:
        """The name of the key that the request bears."""
        if not self._key_digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(key.strip())
            matches = [hmac.compare_digest(digest, each) for each in self._key_digests]
            if any(matches):
                return f"key{matches.index(True)}"
        raise Unauthorized("a valid API key is needed, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'")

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

    def _record(self, scope: Scope, exchange: Exchange, seconds: float) -> None:
        path = scope["path"]
        route = path if path in self._routes else "other"
        if path not in WATCHED:
            metrics.REQUESTS.labels(route, exchange.status).inc()
            logger.info(
                "Request %s: %s %a %d in %.0f ms%s",
                exchange.id,
                scope["method"],
                path[:200],
                exchange.status,
                1000 * seconds,
                "" if exchange.finished else ", cut short",
            )
        if exchange.timings:
            for stage, stage_seconds in exchange.timings.seconds.items():
                metrics.STAGES.labels(route, stage).observe(stage_seconds)


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else secrets.token_hex(8)


def _digest(key: str) -> bytes:
    """Of one length for every key, so that the time of a comparison tells nothing."""
    return hashlib.sha256(key.encode()).digest()
