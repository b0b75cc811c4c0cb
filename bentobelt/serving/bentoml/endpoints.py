"""What BentoML calls for a request to a method's route, and what everyone else finds under that method's name."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import anyio
from bentoml.exceptions import BentoMLException
from starlette.responses import Response

from adaptive_batching.calls import as_failure
from bentobelt.errors import BentobeltError
from bentobelt.runtime.calls.pipelines import Timings, timings
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.serving.http import exchange as exchanges
from bentobelt.serving.http import values
from bentobelt.serving.http.exchange import Exchange


class Endpoint:
    """A member of a service's class. `target` is an async function or generator, and `api` describes it to BentoML.

    One that is `as_bentoml` replies as it would under BentoML alone, but for the errors that are our own.
    """

    def __init__(
        self, name: str, api: Any, target: Callable[..., Any], served: ServedModel | None, as_bentoml: bool = False
    ) -> None:
        self.name = name
        self.api = api
        self._target = target
        self._served = served  # a pipeline has none
        self._as_bentoml = as_bentoml
        self._cancellable = served is not None and served.spec.methods[name].cancellable

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self.api
        exchange = exchanges.current.get()
        if exchange and exchange.awaits_endpoint:  # so it is BentoML that asks
            exchange.awaits_endpoint = False
            return SimpleNamespace(local=self._streamed if self.api.is_stream else self._whole)
        bound = self.api.__get__(instance, owner)
        replicas = self._served.replicas if self._served else []
        if bound is bound.local or not any(replica.would_wait_for_itself(self.name) for replica in replicas):
            return bound
        direct = bound.local
        vars(direct).update(vars(bound))  # such as a task's `submit`
        return direct

    async def _whole(self, /, *args: Any, **kwargs: Any) -> Any:
        exchange = self._begin()
        try:
            return values.sendable(await self._target(*args, **kwargs))
        except (Exception, SystemExit) as error:
            cause = await _cause(error, [*args, *kwargs.values()])
        is_ours = isinstance(cause, BentobeltError)
        if exchange.finished and isinstance(cause, BentobeltError):  # a task, whose result BentoML keeps
            raise BentoMLException(str(cause), error_code=HTTPStatus(cause.status)) from cause
        if exchange.finished or (self._as_bentoml and not is_ours):
            raise cause
        exchange.error = cause
        return Response()

    async def _streamed(self, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        exchange = self._begin()
        async with aclosing(self._target(*args, **kwargs)) as stream:
            exchange.stream = stream
            if self._as_bentoml:  # it writes its own events
                exchange.wants_events = False
            try:
                async for item in stream:
                    exchange.item = values.sendable(item)
                    yield exchange.item
                exchange.exhausted = True
            except (Exception, SystemExit) as error:
                exchange.error = await _cause(error, [*args, *kwargs.values()])

    def _begin(self) -> Exchange:
        exchange = exchanges.current.get()
        assert exchange is not None
        if self._cancellable and exchange.cancel_if_client_leaves:
            exchange.cancel_if_client_leaves()
        if self._served is None:
            exchange.timings = Timings()
            timings.set(exchange.timings)
        return exchange


async def _cause(error: BaseException, arguments: list[Any]) -> Exception:
    """What the caller is to be told."""
    if isinstance(error, OSError | SyntaxError):  # as Pillow raises them
        damage = await anyio.to_thread.run_sync(values.damaged_upload, arguments)
        return damage or error
    return as_failure(error)
