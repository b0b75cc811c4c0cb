"""Runnables and pipelines as one BentoML service."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import anyio
import bentoml
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware

from bentobelt.address import DEFAULT_HOST
from bentobelt.errors import StartupError
from bentobelt.runtime.group import RunnerGroup
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.runner import Runner, pool_of
from bentobelt.runtime.spec import Balance
from bentobelt.serving.gate import Gate
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.observation import HEALTH, observation_app
from bentobelt.serving.routes import native_routes
from bentobelt.serving.supervisor import supervise
from bentobelt.serving.yielding import give_way, path_of
from bentobelt.settings import Settings


def service(
    *parts: type[Runnable] | Runner | Callable[..., Any],
    name: str | None = None,
    replicas: int | None = None,
    balance: Balance | None = None,
    app: Starlette | None = None,
    settings: Settings | None = None,
    **config: Any,
) -> Any:
    """A BentoML service with a route for each method of each Runnable or Runner, and for each async function.

    A method's route is /METHOD, or /RUNNER/METHOD where several have that name. `app` is mounted behind the
    same keys and limits. `config` goes to `bentoml.service`. A bad setting ends the process with one line.
    """
    pipelines: list[Any] = [part for part in parts if _is_pipeline(part)]
    runners = [_as_runner(part) for part in parts if not _is_pipeline(part)]
    if not runners:
        raise TypeError("a service needs at least one Runnable or Runner")
    try:
        settings = settings or Settings()
        group = RunnerGroup([pool_of(runner) for runner in runners], settings, replicas, balance)
        group.check_names()
        routes = native_routes(runners, pipelines)
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None
    lifecycle = Lifecycle(group, settings, is_only_worker=config.get("workers", 1) == 1)
    service_class = type(name or runners[0].runnable.__name__, (), routes | _hooks(lifecycle))
    built = bentoml.service(**_with_defaults(config, settings))(service_class)

    observation = observation_app(lifecycle)
    apps = [observation, app] if app else [observation]
    paths = {route.route for route in routes.values()}
    give_way(apps, paths)
    for mounted in apps:
        built.mount_asgi_app(mounted)
        paths.update(map(path_of, mounted.routes))

    if settings.cors_origins:
        built.add_asgi_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After"],
        )
    opens_health = HEALTH in map(path_of, observation.routes)  # a user's own stays behind the keys
    built.add_asgi_middleware(Gate, lifecycle=lifecycle, routes=paths, opens_health=opens_health)
    return built


def _is_pipeline(part: Any) -> bool:
    return inspect.iscoroutinefunction(part) or inspect.isasyncgenfunction(part)


def _as_runner(part: Any) -> Runner:
    return part if isinstance(part, Runner) else Runner(part)


def _with_defaults(config: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The arguments of `bentoml.service`. A section that the user gives is laid over ours, key by key."""
    is_in_image = os.environ.get("BENTOML_CONTAINERIZED") == "true"
    merged: dict[str, Any] = {
        "workers": 1,  # connections stick to workers, and each would load every replica
        "traffic": {"timeout": settings.timeout_s + 5},  # ours comes first
        # In a Bento's image, loopback would be out of everyone's reach.
        "http": {"host": "0.0.0.0" if is_in_image else DEFAULT_HOST},
        "metrics": {"enabled": False},  # BentoML would make a label of every path that anyone asks for
        "logging": {"access": {"enabled": False}},
    }
    if "tracing" not in config:  # with no exporter too, BentoML would make a span for every token sent
        merged["tracing"] = {"excluded_urls": ".*"}
    for key, value in config.items():
        if isinstance(merged.get(key), dict):
            merged[key] = {**merged[key], **value}
        else:
            merged[key] = value
    return merged


def _hooks(lifecycle: Lifecycle) -> dict[str, Any]:
    """The members of the service's class through which BentoML starts, probes and stops it."""

    async def start(_: Any) -> None:
        lifecycle.start()

    async def stop(_: Any) -> None:
        await anyio.to_thread.run_sync(lifecycle.group.close)

    async def is_ready(_: Any) -> bool:
        return lifecycle.ready

    async def is_alive(_: Any) -> bool:
        return lifecycle.alive

    return {
        "_lifecycle": lifecycle,
        "_supervise": bentoml.on_deployment(lambda: supervise()),
        "_start": bentoml.on_startup(start),
        "_stop": bentoml.on_shutdown(stop),
        "__is_ready__": is_ready,
        "__is_alive__": is_alive,
    }
