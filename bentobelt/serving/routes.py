"""A method or a pipeline as a native BentoML route, typed by its own signature."""

import inspect
import typing
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import anyio
import bentoml
from bentoml.exceptions import BadInput, BentoMLException
from pydantic import ConfigDict, ValidationError
from starlette.responses import Response

from adaptive_batching.calls import as_failure
from bentobelt.runtime import pipelines
from bentobelt.serving import exchange as exchanges
from bentobelt.serving import values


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
            result = await target(*args, **kwargs)
            return values.sendable(result) if exchange else result
        except (Exception, SystemExit) as error:
            if not exchange:
                raise
            exchange.error = await _cause(error, [*args, *kwargs.values()])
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
                async for item in stream:
                    exchange.item = values.sendable(item)
                    yield exchange.item
                exchange.exhausted = True
            except (Exception, SystemExit) as error:
                exchange.error = await _cause(error, [*args, *kwargs.values()])

    endpoint: Any = streamed if streams else whole
    endpoint.__name__ = endpoint.__qualname__ = name
    endpoint.__doc__, endpoint.__signature__ = declared.__doc__, signature
    inputs = _strict(bentoml.api(endpoint).input_spec, declared.__module__)
    return bentoml.api(route=path, input_spec=inputs)(endpoint)


def _strict(inputs: Any, module: str) -> Any:
    """BentoML would ignore unknown fields, log invalid ones, and answer one that it cannot decode with a 500."""
    is_root = getattr(inputs, "__root_input__", False)
    if is_root and list(inputs.model_fields) != ["root"]:  # a pydantic class of the user's, with its own config
        return inputs

    async def from_http_request(cls: Any, request: Any, serde: Any) -> Any:
        try:
            return await serde.parse_request(request, cls)
        except (ValidationError, BentoMLException, MemoryError):
            raise
        except Exception as error:
            refusal = values.unreadable_input(error)
        if exchange := exchanges.current.get():
            exchange.error = refusal
        raise BadInput(str(refusal))

    config = ConfigDict(extra="forbid", hide_input_in_errors=True)
    members = {"model_config": config, "__module__": module, "from_http_request": classmethod(from_http_request)}
    return type("Input", (inputs,), members)


async def _cause(error: BaseException, arguments: list[Any]) -> Exception:
    """What the caller is to be told."""
    if isinstance(error, OSError | SyntaxError):  # as Pillow raises them
        return await anyio.to_thread.run_sync(values.damaged_upload, arguments) or error
    return as_failure(error)


def _signature(function: Callable[..., Any], add_self: bool) -> inspect.Signature:
    """With annotations resolved, and none left out, so that BentoML takes no parameter for its own context."""
    signature, hints = inspect.signature(function), typing.get_type_hints(function, include_extras=True)
    parameters = [each.replace(annotation=hints.get(each.name, Any)) for each in signature.parameters.values()]
    own = [inspect.Parameter("_service", inspect.Parameter.POSITIONAL_ONLY)] if add_self else []
    return inspect.Signature([*own, *parameters], return_annotation=hints.get("return", inspect.Signature.empty))
