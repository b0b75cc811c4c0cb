"""Methods and pipelines as native BentoML routes, each typed by its own signature."""

import inspect
import re
import typing
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import anyio
import bentoml
from bentoml.exceptions import BadInput, BentoMLException
from pydantic import ConfigDict, ValidationError
from starlette.responses import Response

from adaptive_batching.calls import as_failure
from bentobelt.errors import StartupError
from bentobelt.runtime.pipelines import Timings, timings
from bentobelt.runtime.runnable import Method, methods
from bentobelt.runtime.runner import Runner
from bentobelt.serving import exchange as exchanges
from bentobelt.serving import values

RESERVED = ("live", "livez", "readyz", "healthz", "metrics", "status")


def native_routes(runners: list[Runner], pipelines: list[Callable[..., Any]]) -> dict[str, Any]:
    """By name. Raises StartupError for a runner with no methods, and for a name that is used twice."""
    name_counts = Counter(RESERVED)
    name_counts.update(pipeline.__name__ for pipeline in pipelines)
    for runner in runners:
        if not methods(runner.runnable):
            raise StartupError(
                f"{runner.runnable.__name__} has nothing to serve: mark its methods with @bentobelt.method"
            )
        name_counts.update(_routed_methods(runner).keys())

    routes = [_route([pipeline.__name__], pipeline, pipeline, is_pipeline=True) for pipeline in pipelines]
    for runner in runners:
        for name, method in _routed_methods(runner).items():
            path = [name]
            if name_counts[name] > 1:
                path.insert(0, re.sub(r"\W", "_", runner.name))
            handle = getattr(runner, name)
            target = handle.async_stream if method.streams else handle.async_run
            routes.append(_route(path, method.function, target, is_pipeline=False))

    _refuse_repeats([runner.name for runner in runners])
    _refuse_repeats([*RESERVED, *(route.name for route in routes)])
    return {route.name: route for route in routes}


def _routed_methods(runner: Runner) -> dict[str, Method]:
    return {name: method for name, method in methods(runner.runnable).items() if method.route}


def _refuse_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise StartupError(f"the name {name!r} is used twice in one service")


def _route(path: list[str], declared: Callable[..., Any], target: Callable[..., Any], is_pipeline: bool) -> Any:
    """`declared` gives the signature. `target` is called: an async function or an async generator."""
    if inspect.isgeneratorfunction(declared) or inspect.isasyncgenfunction(declared):
        endpoint = _streaming_endpoint(target, is_pipeline)
    else:
        endpoint = _whole_endpoint(target, is_pipeline)
    name = "_".join(path)
    endpoint.__name__ = name
    endpoint.__qualname__ = name
    endpoint.__doc__ = declared.__doc__
    endpoint.__signature__ = _signature(declared, add_self=is_pipeline)
    inputs = _strict(bentoml.api(endpoint).input_spec, declared.__module__)
    return bentoml.api(route="/" + "/".join(path), input_spec=inputs)(endpoint)


def _whole_endpoint(target: Callable[..., Any], is_pipeline: bool) -> Any:
    async def whole(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        exchange = _begin(is_pipeline)
        if not exchange:
            return await target(*args, **kwargs)
        try:
            return values.sendable(await target(*args, **kwargs))
        except (Exception, SystemExit) as error:
            exchange.error = await _cause(error, [*args, *kwargs.values()])
            return Response()

    return whole


def _streaming_endpoint(target: Callable[..., Any], is_pipeline: bool) -> Any:
    async def streamed(_: Any, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        exchange = _begin(is_pipeline)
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

    return streamed


def _begin(is_pipeline: bool) -> exchanges.Exchange | None:
    """The request's exchange. There is none when the service is called as an object."""
    exchange = exchanges.current.get()
    if exchange and is_pipeline:
        exchange.timings = Timings()
        timings.set(exchange.timings)
    return exchange


def _strict(inputs: Any, module: str) -> Any:
    """BentoML would ignore unknown fields, log the values of invalid ones, and give a 500 if it cannot decode one."""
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
        exchange = exchanges.current.get()
        if exchange:
            exchange.error = refusal
        raise BadInput(str(refusal))

    config = ConfigDict(extra="forbid", hide_input_in_errors=True)
    members = {"model_config": config, "__module__": module, "from_http_request": classmethod(from_http_request)}
    return type("Input", (inputs,), members)


async def _cause(error: BaseException, arguments: list[Any]) -> Exception:
    """What the caller is to be told."""
    if isinstance(error, OSError | SyntaxError):  # as Pillow raises them
        damage = await anyio.to_thread.run_sync(values.damaged_upload, arguments)
        return damage or error
    return as_failure(error)


def _signature(function: Callable[..., Any], add_self: bool) -> inspect.Signature:
    """With annotations resolved, and none left out, so that BentoML takes no parameter for its own context."""
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = []
    if add_self:
        parameters.append(inspect.Parameter("_service", inspect.Parameter.POSITIONAL_ONLY))
    for name, parameter in inspect.signature(function).parameters.items():
        parameters.append(parameter.replace(annotation=hints.get(name, Any)))
    return inspect.Signature(parameters, return_annotation=hints.get("return", inspect.Signature.empty))
