"""A method or a pipeline as a native BentoML route, typed by its own signature."""

import inspect
import typing
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import bentoml
from pydantic import ConfigDict
from starlette.responses import Response

from bentobelt.runtime import exchange as exchanges
from bentobelt.runtime import pipelines


def native_route(
    name: str, path: str, declared: Callable[..., Any], target: Callable[..., Any], is_pipeline: bool
) -> Any:
    """`declared` gives the signature. `target` is called: an async function or an async generator."""
    signature = _signature(declared, is_pipeline)
    streams = inspect.isgeneratorfunction(declared) or inspect.isasyncgenfunction(declared)

    def begin() -> exchanges.Exchange | None:
        """There is none when the service is called as an object."""
        exchange = exchanges.current.get()
        if exchange and is_pipeline:
            exchange.timings = pipelines.Timings()
            pipelines.timings.set(exchange.timings)
        return exchange

    async def whole(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        exchange = begin()
        try:
            return await target(*args, **kwargs)
        except Exception as error:
            if not exchange:
                raise
            exchange.error = error
            return Response()

    async def streamed(_: Any, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        exchange = begin()
        async with aclosing(target(*args, **kwargs)) as stream:
            if not exchange:
                async for item in stream:
                    yield item
                return
            exchange.stream = stream
            try:
                async for exchange.item in stream:
                    yield exchange.item
                exchange.exhausted = True
            except Exception as error:
                exchange.error = error

    endpoint: Any = streamed if streams else whole
    endpoint.__name__ = endpoint.__qualname__ = name
    endpoint.__doc__, endpoint.__signature__ = declared.__doc__, signature
    inputs = bentoml.api(endpoint).input_spec
    if not getattr(inputs, "__root_input__", False):  # BentoML would ignore unknown fields, and log invalid ones
        config = ConfigDict(extra="forbid", hide_input_in_errors=True)
        inputs = type("Input", (inputs,), {"model_config": config, "__module__": declared.__module__})
    return bentoml.api(route=path, input_spec=inputs)(endpoint)


def _signature(function: Callable[..., Any], add_self: bool) -> inspect.Signature:
    """With annotations resolved, and none left out, so that BentoML takes no parameter for its own context."""
    signature, hints = inspect.signature(function), typing.get_type_hints(function, include_extras=True)
    parameters = [each.replace(annotation=hints.get(each.name, Any)) for each in signature.parameters.values()]
    own = [inspect.Parameter("_service", inspect.Parameter.POSITIONAL_ONLY)] if add_self else []
    return inspect.Signature([*own, *parameters], return_annotation=hints.get("return", inspect.Signature.empty))
