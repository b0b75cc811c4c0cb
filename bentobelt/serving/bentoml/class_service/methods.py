"""The methods of a plain class as our lanes run them: all on the server's loop, the plain ones by way of threads."""

import inspect
from dataclasses import replace

from bentobelt.errors import StartupError
from bentobelt.runtime.calls.threads import SharedThreads
from bentobelt.runtime.declaration import MARK, Method, methods
from bentobelt.serving.bentoml.class_service.batchable import BatchSizes, as_under_bentoml
from bentobelt.serving.bentoml.marks import is_api


def declared_methods(users_class: type) -> dict[str, Method]:
    """As in BentoML, a method that is overridden without a decorator is served no more."""
    declared = {}
    for name, method in methods(users_class).items():
        member = inspect.getattr_static(users_class, name)
        if method.self_scheduled:
            raise StartupError(f"{method.function.__qualname__}: only a bentobelt.Runnable can schedule its own calls")
        if is_api(member) or hasattr(member, MARK):
            declared[name] = method
    return declared


def for_lanes(service: str, declared: dict[str, Method], threads: SharedThreads, max_waiting: int) -> dict[str, Method]:
    """Unless our decorator says otherwise, each has as many calls in progress as BentoML would let in."""
    sizes = BatchSizes(service, list(declared.values()))
    laned = {}
    for name, method in declared.items():
        if method.batch:
            method = as_under_bentoml(name, method, sizes)
        elif not method.sets_concurrency:
            method = replace(method, concurrency=max_waiting if method.is_async or method.streams else threads.count)
        laned[name] = replace(_on_threads(method, threads), reads_ahead=False)
    return laned


def _on_threads(method: Method, threads: SharedThreads) -> Method:
    if method.is_async:
        return method
    if method.streams:
        return replace(method, function=threads.async_generator(method.function), shares_threads="after_reply")
    return replace(method, function=threads.coroutine(method.function), shares_threads="before_reply")
