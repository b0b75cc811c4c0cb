"""Methods and pipelines as native BentoML routes, each typed by its own signature."""

import copy
import functools
import inspect
import re
import typing
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing
from typing import Any

import bentoml
from _bentoml_sdk.io_models import IORootModel  # type: ignore[import-untyped]
from bentoml.exceptions import BadInput, BentoMLException
from pydantic import ConfigDict, ValidationError

from bentobelt.errors import InvalidRequest, StartupError
from bentobelt.runtime.declaration import CONTEXT_NAMES, Method
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.runner_method import RunnerMethod
from bentobelt.serving.bentoml.endpoints import Endpoint
from bentobelt.serving.http import exchange as exchanges
from bentobelt.serving.http import values

RESERVED = ("live", "livez", "readyz", "healthz", "metrics", "status")
UPLOADS_ONLY = {"uploads_only": True}


def native_endpoints(
    served_models: Sequence[ServedModel], pipelines: Sequence[Callable[..., Any]], start: Callable[[], None]
) -> dict[str, Endpoint]:
    """By name. `start` comes before a call on the service as an object, which no server has started.

    Raises StartupError for a runner with no methods, and for a name that is used twice.
    """
    name_counts = Counter(RESERVED)
    name_counts.update(pipeline.__name__ for pipeline in pipelines)
    for served in served_models:
        if not served.spec.methods:
            raise StartupError(
                f"{served.spec.runnable.__name__} has nothing to serve: mark its methods with @bentobelt.method"
            )
        name_counts.update(_routed_methods(served).keys())

    named = [(pipeline.__name__, _pipeline_endpoint(pipeline, start)) for pipeline in pipelines]
    for served in served_models:
        for name, method in _routed_methods(served).items():
            path = [name]
            if name_counts[name] > 1:
                path.insert(0, re.sub(r"\W", "_", served.spec.name))
            handle = RunnerMethod(served, name)
            function = _calling(_by_kind(handle, method), method, start)
            api = describe(method, function, path)
            named.append(("_".join(path), Endpoint(name, api, awaitable(handle, method), served)))

    _refuse_repeats([served.spec.name for served in served_models])
    _refuse_repeats([*RESERVED, *(name for name, _ in named)])
    _refuse_repeats([endpoint.api.route for _, endpoint in named])
    return dict(named)


def awaitable(handle: RunnerMethod, method: Method) -> Callable[..., Any]:
    return handle.async_stream if method.streams else handle.async_run


def describe(method: Method, function: Callable[..., Any], path: list[str]) -> Any:
    """What `bentoml.api` would make of the method, with this function in its place. BentoML is to batch none."""
    if method.api:
        api = copy.copy(method.api)
        api.batchable = False
        if len(path) > 1 and api.route == f"/{api.name}":
            api.route = "/" + "/".join(path)
            api.name = "_".join(path)
    else:
        route = method.route if isinstance(method.route, str) else "/" + "/".join(path)
        api = _new_api(method, "_".join(path), route)
    api.func = function
    api.output_spec = _with_known_type(api.output_spec)
    return api


def _with_known_type(outputs: Any) -> Any:
    """BentoML would work out a reply's JSON schema for every request, only to tell its media type."""
    if not issubclass(outputs, IORootModel):
        return outputs
    members = {"__module__": outputs.__module__, "mime_type": staticmethod(functools.cache(outputs.mime_type))}
    return type(outputs.__name__, (outputs,), members)


def _routed_methods(served: ServedModel) -> dict[str, Method]:
    return {name: method for name, method in served.spec.methods.items() if method.route}


def _refuse_repeats(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise StartupError(f"the name {name!r} is used twice in one service")


def _pipeline_endpoint(pipeline: Callable[..., Any], start: Callable[[], None]) -> Endpoint:
    method = Method(pipeline)
    name = pipeline.__name__
    api = _new_api(method, name, f"/{name}", add_self=True)
    api.func = _calling(pipeline, method, start)
    api.func.__signature__ = _signature(pipeline, add_self=True)
    return Endpoint(name, api, pipeline, served=None)


def _by_kind(handle: RunnerMethod, method: Method) -> Callable[..., Any]:
    if method.is_async:
        return awaitable(handle, method)
    return handle.stream if method.streams else handle.run


def _calling(target: Callable[..., Any], method: Method, start: Callable[[], None]) -> Any:
    """A function of the method's own kind, by which BentoML tells how a service that depends on this one calls it."""

    def plain(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        start()
        return target(*args, **kwargs)

    def generator(_: Any, /, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        yield from plain(_, *args, **kwargs)

    async def coroutine(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await plain(_, *args, **kwargs)

    async def async_generator(_: Any, /, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(plain(_, *args, **kwargs)) as stream:
            async for item in stream:
                yield item

    chosen: Callable[..., Any] = generator if method.streams else plain
    if method.is_async:
        chosen = async_generator if method.streams else coroutine
    return functools.wraps(method.function, updated=())(chosen)


def _new_api(method: Method, name: str, route: str, add_self: bool = False) -> Any:
    declared = method.function
    if method.context_parameter not in (None, *CONTEXT_NAMES):
        raise StartupError(f"{declared.__qualname__}: a bentoml.Context must be named ctx or context")
    described = _calling(declared, method, start=lambda: None)  # BentoML only reads it
    described.__name__ = name
    described.__qualname__ = name
    described.__signature__ = _signature(declared, add_self)
    inputs = _strict(bentoml.api(described).input_spec, declared.__module__)
    return bentoml.api(route=route, input_spec=inputs)(described)


def _strict(inputs: Any, module: str) -> Any:
    """BentoML would ignore unknown fields, log the values of invalid ones, and give a 500 if it cannot decode one."""
    is_root = getattr(inputs, "__root_input__", False)
    if is_root and list(inputs.model_fields) != ["root"]:  # a pydantic class of the user's, with its own config
        return inputs

    async def from_http_request(cls: Any, request: Any, serde: Any) -> Any:
        try:
            await _refuse_addresses(request, cls)
            await _check_form(request, cls)
            return await serde.parse_request(request, cls)
        except (ValidationError, BentoMLException, MemoryError):
            raise
        except InvalidRequest as error:
            refusal = error
        except Exception as error:
            refusal = values.unreadable_input(error)
        exchange = exchanges.current.get()
        if exchange:
            exchange.error = refusal
        raise BadInput(str(refusal))

    config = ConfigDict(extra="forbid", hide_input_in_errors=True)
    members = {"model_config": config, "__module__": module, "from_http_request": classmethod(from_http_request)}
    return type("Input", (inputs,), members)


async def _refuse_addresses(request: Any, inputs: Any) -> None:
    """BentoML would download a file that a form gives as a URL, whatever its size. A field can say that it must not."""
    names = [name for name, field in inputs.model_fields.items() if field.json_schema_extra == UPLOADS_ONLY]
    if names:
        form = await request.form()
        for name in names:
            if not form or any(isinstance(value, str) for value in form.getlist(name)):
                raise InvalidRequest(f"{name} must be uploaded, in a form", name)


async def _check_form(request: Any, inputs: Any) -> None:
    """BentoML reads each field of a form as JSON, unless it is for a file."""
    exchange = exchanges.current.get()
    if not (exchange and request.headers.get("content-type", "").startswith("multipart/form-data")):
        return
    for name, value in (await request.form()).multi_items():
        if name in inputs.multipart_fields:
            continue
        if isinstance(value, str):
            await exchange.check_json(value.encode())
        else:
            await exchange.check_json(await value.read())
            await value.seek(0)


def _signature(function: Callable[..., Any], add_self: bool) -> inspect.Signature:
    """With annotations resolved, and none left out, so that BentoML takes no parameter for its own context."""
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = []
    if add_self:
        parameters.append(inspect.Parameter("_service", inspect.Parameter.POSITIONAL_ONLY))
    for name, parameter in inspect.signature(function).parameters.items():
        parameters.append(parameter.replace(annotation=hints.get(name, Any)))
    return inspect.Signature(parameters, return_annotation=hints.get("return", inspect.Signature.empty))
