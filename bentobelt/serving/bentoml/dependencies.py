"""`bentoml.depends` on a Runnable. BentoML's client belongs to the server's event loop, and a replica has its own."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable
from typing import Any

CLIENT_TYPES = ("RemoteProxy", "AsyncClient", "AsyncTask")


class Relayed:
    """Stands for a client or one of its methods. What they give to await is awaited on the client's loop."""

    def __init__(self, target: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._target = target
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        return Relayed(member, self._loop) if callable(member) else self._relayed(member)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._relayed(self._target(*args, **kwargs))

    def _relayed(self, value: Any) -> Any:
        if inspect.iscoroutine(value):
            return self._result(value)
        if inspect.isasyncgen(value):
            return self._items(value)
        return Relayed(value, self._loop) if type(value).__name__ in CLIENT_TYPES else value

    async def _result(self, work: Awaitable[Any]) -> Any:
        async def there() -> Any:
            return await work

        return self._relayed(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(there(), self._loop)))

    async def _items(self, items: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, None]:
        """If it is dropped before its end, the loop that has begun it closes it."""
        end = object()
        while (item := await self._result(anext(items, end))) is not end:
            yield item
