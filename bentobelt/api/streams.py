"""A reply of server-sent events."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bentobelt.serving.http import replies


class EventStream(Response):
    """The headers wait for the first event, so that whatever fails before it still gets its own status."""

    def __init__(self, events: AsyncGenerator[bytes, None], error_event: Callable[[Exception], bytes]) -> None:
        self._events = events
        self._error_event = error_event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            try:
                first = await anext(events)
            except Exception as error:
                return await replies.error_response(error, scope["path"])(scope, receive, send)
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            last = b""
            try:
                async for event in events:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            except Exception as error:
                last = self._error_event(error)
        await send({"type": "http.response.body", "body": last})
