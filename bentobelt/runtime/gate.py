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
import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bentobelt.errors import InvalidRequest, TimedOut, TooLarge, Unauthorized
from bentobelt.runtime import exchange as exchanges
from bentobelt.runtime import metrics, replies
from bentobelt.runtime.exchange import Exchange
from bentobelt.runtime.lifecycle import Lifecycle

logger = logging.getLogger(__name__)

MAX_NESTING = 64
MAX_CONTAINERS, MAX_VALUES = 2**17, 2**20  # for each 16 MiB that a body may have
# Probes, and pages that hold no state. All else needs a key, if any are set.
OPEN = re.compile(r"/(livez|readyz|healthz|live|docs\.json|openapi\.json|(assets|static_content)/[\w./-]+)?")
UPLOADS = ("multipart/", "image/", "audio/", "video/", "application/octet-stream")
JSON_ROUTES = ("/v1/", "/tokenize", "/detokenize")  # read as JSON whatever the body claims to be
WATCHED = ("/status", "/metrics")  # polled, so not logged; and answered while the model loads


def check_shape(body: bytes, scale: int) -> None:
    """Parsing holds the GIL, and so every stream, for a time that grows with the count of values, not of bytes."""
    others = bytes(set(range(256)) - set(b'"[]{},'))
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, others), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    opening, closing = ((marks == left) | (marks == right) for left, right in (b"[{", b"]}"))
    for name, count, limit in (
        ("arrays and objects", np.count_nonzero(opening), MAX_CONTAINERS * scale),
        ("values", np.count_nonzero(marks == ord(",")) + 1, MAX_VALUES * scale),
    ):
        if count > limit:
            raise InvalidRequest(f"the request's JSON has more {name} than the limit of {limit}")
    if np.cumsum(opening.astype(np.int8) - closing, dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise InvalidRequest(f"the request's JSON is nested deeper than the limit of {MAX_NESTING}")


class Gate:
    def __init__(self, app: ASGIApp, lifecycle: Lifecycle, routes: Collection[str]) -> None:
        self._app, self._lifecycle, self._routes, self._settings = app, lifecycle, routes, lifecycle.settings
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
                    except Exception as error:
                        exchange.error = exchange.error or error
                tasks.cancel_scope.cancel()
            await exchange.conclude()
        finally:
            self._lifecycle.exchanges.discard(exchange)
            self._account(scope, exchange, time.monotonic() - started)

    async def _serve(self, scope: Scope, receive: Receive, headers: Headers, exchange: Exchange, tasks: Any) -> None:
        replies.key_name.set(self._authorize(headers))
        unread: list[Message] = [
            {"type": "http.request", "body": await self._read(scope["path"], headers, receive, exchange)}
        ]

        async def replay() -> Message:
            while not unread:
                await anyio.sleep_forever()
            return unread.pop()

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

    async def _read(self, path: str, headers: Headers, receive: Receive, exchange: Exchange) -> bytes:
        limit, declared, body = self._settings.max_body_bytes, headers.get("content-length", ""), bytearray()
        message: Message = {"more_body": not (declared.isdigit() and int(declared) > limit)}
        with anyio.move_on_after(self._settings.timeout_s) as deadline:
            while message.get("more_body") and len(body) <= limit:
                message = await receive()
                body += message.get("body", b"")
        if deadline.cancelled_caught:
            raise TimedOut(f"the request's body did not arrive within {self._settings.timeout_s:g} s (timeout_s)")
        if "type" not in message or len(body) > limit:
            raise TooLarge(f"the request's body is over the limit of {limit} bytes (max_body_bytes)")
        if message["type"] == "http.disconnect":
            exchange.abort(None)
            await anyio.lowlevel.checkpoint()
        data, scale = bytes(body), -(-limit // 2**24)
        if not headers.get("content-type", "").startswith(UPLOADS) or path.startswith(JSON_ROUTES):
            if len(data) > 2**16:
                await anyio.to_thread.run_sync(check_shape, data, scale)
            elif data.count(b"[") + data.count(b"{") > MAX_NESTING:
                check_shape(data, scale)
        return data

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
