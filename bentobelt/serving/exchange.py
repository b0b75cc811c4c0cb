"""One HTTP request's reply, watched on its way out so that a failure never looks like a clean end."""

import base64
import json
import re
import time
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from typing import Any

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Scope, Send

from bentobelt.runtime.pipelines import Timings
from bentobelt.serving import replies

FAREWELL_SECONDS = 1  # for telling a client of an error, who may not be reading

current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


class Exchange:
    """BentoML turns an error in a native stream into a clean end, so native routes leave theirs in `error`."""

    def __init__(self, scope: Scope, send: Send, request_id: str) -> None:
        self.id, self.status = request_id, 0
        self.cancel_scope, self.last_sent = anyio.CancelScope(), time.monotonic()
        self.error: BaseException | None = None
        self.timings: Timings | None = None
        self.stream: AsyncGenerator[Any, None] | None = None  # of a native route
        self.exhausted = False
        self.item: Any = None  # the one that BentoML is sending
        self.finished = False
        self._scope, self._send = scope, send
        self._wants_events = "text/event-stream" in Headers(scope=scope).get("accept", "")
        self._sends_events = False

    def abort(self, error: BaseException | None) -> None:
        """With no error, the client has gone."""
        self.error = self.error or error
        self.cancel_scope.cancel()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self.error:
                return
            self._start(message)
        elif not self.status:
            return
        elif not message.get("more_body"):
            if self.stream and not self.exhausted:
                self.error = self.error or TypeError(
                    "an item of the stream does not fit the method's return annotation"
                )
                return
            if self.stream and self._sends_events and self.timings:
                message = {**message, "body": replies.event(json.dumps(self._milliseconds()).encode(), "timings")}
            self.finished = True
        elif self.stream and self._sends_events:
            message = {**message, "body": replies.event(self._item_as_json(message["body"]))}
        await self._send(message)
        self.last_sent = time.monotonic()

    async def conclude(self) -> None:
        """Send the error in whatever way is left. A stream without events lacks its last chunk, so clients raise."""
        error, self.error, stream, self.stream = self.error, None, self.stream, None
        if stream:
            await stream.aclose()
        with anyio.move_on_after(FAREWELL_SECONDS):
            if not self.status:  # BentoML waits for a reply even to a client that has gone
                response = replies.error_response(error) if error else replies.json_response(None, 499)
                await response(self._scope, anyio.sleep_forever, self.send)  # type: ignore[arg-type]
            elif error and not self.finished and self._sends_events:
                await self._send({"type": "http.response.body", "body": replies.error_event(error)})
            elif error:
                replies.describe(error)

    def _start(self, message: Message) -> None:
        message["headers"] = list(message.get("headers", ()))
        self.status, headers = message["status"], MutableHeaders(scope=message)
        headers["X-Request-ID"] = self.id
        if self.status >= 400:
            self.stream = None
        if self.stream and self._wants_events:
            headers["Content-Type"], headers["Cache-Control"] = "text/event-stream", "no-cache"
        self._sends_events = (
            self._wants_events if self.stream else "text/event-stream" in headers.get("content-type", "")
        )
        if self.timings:
            stages = (
                f"{re.sub(r'[^A-Za-z0-9_.-]', '_', name)};dur={took}" for name, took in self._milliseconds().items()
            )
            headers["Server-Timing"] = ", ".join(stages)

    def _milliseconds(self) -> dict[str, float]:
        return {
            name: round(1000 * seconds, 1) for name, seconds in (self.timings.seconds if self.timings else {}).items()
        }

    def _item_as_json(self, body: bytes) -> bytes:
        """BentoML sends text and bytes as they are, and all else as JSON."""
        if isinstance(self.item, str | bytes):
            return json.dumps(
                self.item if isinstance(self.item, str) else base64.b64encode(self.item).decode()
            ).encode()
        return body
