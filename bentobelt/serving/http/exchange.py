"""One HTTP request's reply, watched on its way out so that a failure never looks like a clean end."""

import asyncio
import base64
import json
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Scope, Send

from bentobelt.runtime.calls.pipelines import Timings
from bentobelt.runtime.telemetry.usage import Usage
from bentobelt.serving.http import replies
from bentobelt.serving.http.keys import NO_KEY

FAREWELL_SECONDS = 1  # for telling a client of an error, who may not be reading
CLIENT_GONE = 499  # nginx's status for it

current: ContextVar["Exchange | None"] = ContextVar("exchange", default=None)


class Exchange:
    """BentoML turns an error in a native stream into a clean end, so native routes leave theirs in `error`."""

    def __init__(
        self, scope: Scope, send: Send, request_id: str, check_json: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self.check_json = check_json  # against the limits, for JSON that comes inside a body
        self.id = request_id
        self.key = NO_KEY
        self.usage = Usage()
        self.status = 0  # until the reply has begun
        self.cancel_scope = anyio.CancelScope()
        self.last_sent = time.monotonic()
        self.error: BaseException | None = None
        self.awaits_endpoint = False  # it is for a method's route, and BentoML has yet to look that method up
        self.timings: Timings | None = None
        self.stream: AsyncGenerator[Any, None] | None = None  # of a native route
        self.exhausted = False  # that stream has given its last item
        self.item: Any = None  # the one that BentoML is sending
        self.finished = False  # the whole reply has been sent
        self.is_replied = asyncio.Event()  # it has been sent, or never will be
        self.cancel_if_client_leaves: Callable[[], object] | None = None  # where that is not done unasked
        self._scope = scope
        self._send = send
        self.wants_events = "text/event-stream" in Headers(scope=scope).get("accept", "")
        self._sends_events = False

    def abort(self, error: BaseException | None) -> None:
        """With no error, the client has gone."""
        self.error = self.error or error
        self.cancel_scope.cancel()

    async def send(self, message: Message) -> None:
        """What it holds back after an error, `conclude` makes up for."""
        if message["type"] == "http.response.start":
            outgoing = self._head(message)
        elif not self.status:  # its head was held back
            outgoing = None
        elif message.get("more_body"):
            outgoing = self._middle(message)
        else:
            outgoing = self._end(message)
        if outgoing is not None:
            await self._send(outgoing)
            self.last_sent = time.monotonic()
            if self.finished:
                self.is_replied.set()

    async def close_stream(self) -> None:
        stream = self.stream
        self.stream = None
        if stream:
            await stream.aclose()

    async def conclude(self) -> None:
        """Send the error in whatever way is left. A stream without events is left unended, so clients raise."""
        error = self.error
        path = self._scope["path"]
        self.error = None  # or `send` would hold back the error's own reply
        await self.close_stream()
        with anyio.move_on_after(FAREWELL_SECONDS):
            if not self.status:  # BentoML waits for a reply even to a client that has gone
                response = replies.error_response(error, path) if error else replies.json_response(None, CLIENT_GONE)
                await response(self._scope, anyio.sleep_forever, self.send)  # type: ignore[arg-type]
            elif error and not self.finished and self._sends_events:
                await self._send({"type": "http.response.body", "body": replies.error_event(error, path)})
            elif error:
                replies.describe(error)  # for the log

    def _head(self, message: Message) -> Message | None:
        if self.error:
            return None
        self.status = message["status"]
        message["headers"] = list(message.get("headers", ()))
        headers = MutableHeaders(scope=message)
        headers["X-Request-ID"] = self.id
        if self.status >= 400:
            self.stream = None
        if not self.stream:
            self._sends_events = "text/event-stream" in headers.get("content-type", "")
        elif self.wants_events:
            self._sends_events = True
            headers["Content-Type"] = "text/event-stream"
            headers["Cache-Control"] = "no-cache"
        if self.timings:
            headers["Server-Timing"] = _server_timing(self.timings)
        return message

    def _middle(self, message: Message) -> Message:
        if self.stream and self._sends_events:
            return {**message, "body": replies.event(self._item_as_json(message["body"]))}
        return message

    def _end(self, message: Message) -> Message | None:
        if self.stream and not self.exhausted:
            self.error = self.error or TypeError("an item of the stream does not fit the method's return annotation")
            return None
        self.finished = True
        if self.stream and self._sends_events and self.timings:
            data = json.dumps(self.timings.milliseconds()).encode()
            return {**message, "body": replies.event(data, "timings")}
        return message

    def _item_as_json(self, body: bytes) -> bytes:
        """BentoML sends text and bytes as they are, and all else as JSON."""
        if isinstance(self.item, str):
            return json.dumps(self.item).encode()
        if isinstance(self.item, bytes):
            return json.dumps(base64.b64encode(self.item).decode()).encode()
        return body


def _server_timing(timings: Timings) -> str:
    stages = []
    for name, milliseconds in timings.milliseconds().items():
        safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
        stages.append(f"{safe_name};dur={milliseconds}")
    return ", ".join(stages)
