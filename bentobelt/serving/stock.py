"""The service of a class that was written for `@bentoml.service`.

BentoML still makes its instance and runs its hooks. Only the calls to its methods take another way, through our lanes.
"""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import replace
from typing import Any

import bentoml

from bentobelt import machine
from bentobelt.errors import StartupError
from bentobelt.runtime.declaration import APP_LISTS, MARK, Method, is_api, methods, run_hooks
from bentobelt.runtime.entry import Entry
from bentobelt.runtime.group import RunnerGroup
from bentobelt.runtime.runner_method import RunnerMethod
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.serving.assembly import Assembled, allowing_for_tasks, assemble, laid_over, own_members
from bentobelt.serving.carrying import carrying
from bentobelt.serving.changes import Changes
from bentobelt.serving.endpoints import Endpoint
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.routes import awaitable, describe
from bentobelt.settings import Settings

CLIENTS = ("__self_proxy__", "to_async", "to_sync")  # through which an instance calls its own service


def stock_service(
    users_class: type,
    name: str | None,
    replicas: int | None,
    balance: Balance | None,
    settings: Settings,
    config: Mapping[str, Any],
) -> Assembled:
    if config.get("cmd") or hasattr(users_class, "__command__"):
        raise StartupError(f"{users_class.__name__} runs a command of its own, so keep it under @bentoml.service")
    name = name or users_class.__name__
    declared = _declared(users_class)
    settings = allowing_for_tasks(_with_timeout(settings, config), list(declared.values()))
    workers = machine.cores() if config.get("workers") == "cpu_count" else config.get("workers")
    count = settings.replicas or replicas or workers or 1
    threads = config.get("threads") or 1

    instances: list[Any] = []
    laned = {key: _as_laned(method, threads, settings.max_waiting) for key, method in declared.items()}
    spec = RunnerSpec(users_class, name, {}, laned, count, balance, None, thread_safe=threads > 1, adopted=instances)
    entry = Entry(spec)
    group = RunnerGroup([entry], settings)
    group.check_names()
    lifecycle = Lifecycle(group, settings, is_only_worker=True)
    lifecycle.against_changes = "BentoML makes the instance of a plain class, so only a Runnable can be loaded anew"

    members = _restated(users_class)
    for key, method in declared.items():
        if method.route:
            api = describe(method, method.function, [key])
            members[key] = Endpoint(key, api, awaitable(RunnerMethod(entry, key), method), entry, stock=True)
    inner = type(users_class)(users_class.__name__, (users_class,), members | own_members(lifecycle, users_class))

    defaults = {"logging": {"access": {"enabled": False}}}  # the gate logs each request
    arguments = laid_over(defaults, config) | {"name": name, "workers": 1}
    arguments["traffic"] = {**config.get("traffic", {}), "timeout": settings.timeout_s + 5}  # ours comes first
    if config.get("image", True):
        arguments["image"] = carrying(config.get("image"))
    service = assemble(inner, arguments, lifecycle, Changes(group), functools.partial(_replicated, instances, count))
    service.batchable_routes = frozenset(each.api.name for each in declared.values() if each.api and each.api.batchable)
    return service


def _restated(users_class: type) -> dict[str, Any]:
    """What a subclass must have as its own: BentoML looks for views there, and deletes its lists of apps from there."""
    members: dict[str, Any] = {key: getattr(users_class, key) for key in ("__module__", "__qualname__", "__doc__")}
    for key in APP_LISTS:
        members[key] = getattr(users_class, key, [])
    for key, member in vars(users_class).items():
        if inspect.isfunction(member) and not key.startswith("__"):
            members[key] = member
    return members


def _declared(users_class: type) -> dict[str, Method]:
    """As in BentoML, a method that is overridden without a decorator is served no more."""
    declared = {}
    for name, method in methods(users_class).items():
        member = inspect.getattr_static(users_class, name)
        if method.self_scheduled:
            raise StartupError(f"{method.function.__qualname__}: only a bentobelt.Runnable can schedule its own calls")
        if is_api(member) or hasattr(member, MARK):
            declared[name] = method
    return declared


def _with_timeout(settings: Settings, config: Mapping[str, Any]) -> Settings:
    timeout = config.get("traffic", {}).get("timeout")
    if not timeout:
        return settings
    implied = {"timeout_s": timeout, "stuck_s": max(timeout, settings.stuck_s)}
    return settings.model_construct(settings.model_fields_set, **implied | settings.model_dump(exclude_unset=True))


def _as_laned(method: Method, threads: int, max_waiting: int) -> Method:
    """Unless our decorator says otherwise, it has as many calls in progress as BentoML would let in."""
    concurrency = method.concurrency
    if not method.batch and not hasattr(method.function, MARK):
        concurrency = max_waiting if method.is_async else threads
    function = method.function if method.is_async else _outside_the_loop(method)
    return replace(method, function=function, concurrency=concurrency)


def _outside_the_loop(method: Method) -> Callable[..., Any]:
    """Plain code that was written for BentoML's threads may call `asyncio.run`, which refuses if a loop is running."""
    function = method.function

    def plain(*args: Any, **kwargs: Any) -> Any:
        with _loop_hidden():
            return function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        end = object()
        with closing(function(*args, **kwargs)) as items:
            while True:
                with _loop_hidden():
                    item = next(items, end)
                if item is end:
                    return
                yield item

    return functools.wraps(function)(generator if method.streams else plain)


@contextmanager
def _loop_hidden() -> Iterator[None]:
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)


@asynccontextmanager
async def _replicated(instances: list[Any], count: int, first: Any) -> AsyncIterator[None]:
    """Makes the replicas after BentoML's own as it has made that, each under the number that its worker would have."""
    instances[:] = [first]
    first_index = bentoml.server_context.worker_index
    try:
        for number in range(2, count + 1):
            bentoml.server_context.worker_index = number
            instance = first.bento_service()
            await run_hooks(instance, "startup")
            vars(instance).update({name: getattr(first, name) for name in CLIENTS})
            instances.append(instance)
        bentoml.server_context.worker_index = first_index
        yield
    finally:
        for instance in instances[1:]:
            await run_hooks(instance, "shutdown")
        instances.clear()
