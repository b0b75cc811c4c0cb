"""The middleware in front of every route: keys, limits, deadlines, disconnects, and one log line a request."""

import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Collection
from typing import Any

import anyio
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

logger = logging.getLogger(__name__)

# Probes, and pages that hold no state. All else needs a key, if any are set.
OPEN = re.compile(r"/(livez|readyz|healthz|live|docs\.json|openapi\.json|(assets|static_content)/[\w./-]+)?")
WATCHED = ("/status", "/metrics")  # polled, so not logged; and answered while the model loads


class Gate:
    def __init__(self, app: ASGIApp, lifecycle: Lifecycle, routes: Collection[str]) -> None:
        self._app, self._lifecycle, self._routes, self._settings = app, lifecycle, routes, lifecycle.settings
        self._bodies = BodyReader(self._settings)
        self._keys = [hashlib.sha256(key.encode()).digest() for key in self._settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http" or (scope["method"] in ("GET", "HEAD") and OPEN.fullmatch(scope["path"])):
            return await self._app(scope, receive, send)
        headers, started = Headers(scope=scope), time.monotonic()
        given = headers.get("x-request-id", "")
        exchange = Exchange(
            scope, send, given if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", given) else secrets.token_hex(8)
        )
        exchanges.current.set(exchange)
        replies.request_id.set(exchange.id)
        self._lifecycle.exchanges.add(exchange)
        try:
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
            self._lifecycle.exchanges.discard(exchange)
            self._account(scope, exchange, time.monotonic() - started)

    async def _serve(self, scope: Scope, receive: Receive, headers: Headers, exchange: Exchange, tasks: Any) -> None:
        key_name.set(self._authorize(headers))
        unread: list[Message] = []

        async def replay() -> Message:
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
        if not self._keys:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode()).digest()
        matches = [hmac.compare_digest(digest, each) for each in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            raise Unauthorized("a valid API key is needed, as 'Authorization: Bearer KEY'")
        return f"key{matches.index(True)}"

    async def _watch(self, receive: Receive, exchange: Exchange) -> None:
        """Cancel the work when the client leaves, or when nothing has been sent for too long."""
        timeout = self._settings.timeout_s
        while (left := exchange.last_sent + timeout - time.monotonic()) > 0:
            with anyio.move_on_after(left):
                if (await receive())["type"] == "http.disconnect":
                    return None if exchange.finished else exchange.abort(None)
        exchange.abort(TimedOut(f"nothing could be sent for {timeout:g} s (timeout_s)"))

    def _account(self, scope: Scope, exchange: Exchange, seconds: float) -> None:
        route = scope["path"] if scope["path"] in self._routes else "other"
        if scope["path"] not in WATCHED:
            metrics.REQUESTS.labels(route, exchange.status).inc()
            cut = "" if exchange.finished else ", cut short"
            logger.info(
                "Request %s: %s %a %d in %.0f ms%s",
                exchange.id,
                scope["method"],
                scope["path"][:200],
                exchange.status,
                1000 * seconds,
                cut,
            )
        for name, took in exchange.timings.seconds.items() if exchange.timings else ():
            metrics.STAGES.labels(route, name).observe(took)
