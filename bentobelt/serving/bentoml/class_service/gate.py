"""The gate of a plain class. A body is read as the route asks for it, and a client that leaves stops nothing."""

import functools
import math

import anyio
from anyio.abc import TaskGroup
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from bentobelt.errors import BentobeltError
from bentobelt.serving.http.exchange import Exchange
from bentobelt.serving.http.gate import Gate


class ClassGate(Gate):
    """The deadline for a reply to begin is left to BentoML, and closing a stream to Starlette."""

    ALWAYS_LOGS = False

    async def _serve(
        self, scope: Scope, receive: Receive, headers: Headers, exchange: Exchange, tasks: TaskGroup
    ) -> None:
        exchange.key = self._identify(scope, headers, exchange.usage)
        exchange.cancel_if_client_leaves = functools.partial(tasks.start_soon, _abort_on_leaving, receive, exchange)
        with self._bodies.within(scope["path"], headers, receive) as limited:
            await self._admit(scope, exchange)
            try:
                await self._app(
                    scope, functools.partial(_or_abort, limited, exchange), functools.partial(self._send, exchange)
                )
            finally:
                exchange.cancel_if_client_leaves = None  # a cycle

    async def _send(self, exchange: Exchange, message: Message) -> None:
        """A stream may pause for any time, but its reader may not."""
        if not message.get("more_body"):
            await exchange.send(message)
            return
        exchange.cancel_scope.deadline = anyio.current_time() + self._settings.timeout_s
        await exchange.send(message)
        exchange.cancel_scope.deadline = math.inf


async def _or_abort(receive: Receive, exchange: Exchange) -> Message:
    """The route that reads would take the refusal for a failure of its own."""
    try:
        return await receive()
    except BentobeltError as refusal:
        exchange.abort(refusal)
    await anyio.lowlevel.checkpoint()
    return {"type": "http.disconnect"}


async def _abort_on_leaving(receive: Receive, exchange: Exchange) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if not exchange.finished:
        exchange.abort(None)
