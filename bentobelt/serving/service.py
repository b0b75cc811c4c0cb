"""Runnables and pipelines as one BentoML service."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import anyio
import bentoml
import prometheus_client
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from bentobelt.address import DEFAULT_HOST
from bentobelt.errors import StartupError
from bentobelt.runtime.group import RunnerGroup
from bentobelt.runtime.runnable import Runnable, methods
from bentobelt.runtime.runner import Balance, Runner
from bentobelt.serving import metrics
from bentobelt.serving.gate import Gate
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.replies import json_response
from bentobelt.serving.routes import native_route
from bentobelt.serving.supervisor import supervise
from bentobelt.settings import Settings

RESERVED = {"live", "livez", "readyz", "healthz", "metrics", "status"}
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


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
    pipelines: list[Any] = [
        part for part in parts if inspect.iscoroutinefunction(part) or inspect.isasyncgenfunction(part)
    ]
    others: list[Any] = [part for part in parts if part not in pipelines]
    runners = [part if isinstance(part, Runner) else Runner(part) for part in others]
    if not runners:
        raise TypeError("a service needs at least one Runnable or Runner")
    try:
        settings = settings or Settings()
        group = RunnerGroup(runners, settings, replicas, balance)
        group.check_names()
        routes = _routes(runners, pipelines)
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None
    lifecycle = Lifecycle(group, settings, is_only_worker=config.get("workers", 1) == 1)
    defaults: dict[str, Any] = {
        "workers": 1,  # connections stick to workers, and each would load every replica
        "traffic": {"timeout": settings.timeout_s + 5},  # ours comes first
        # In a Bento's image, loopback would be out of everyone's reach.
        "http": {"host": "0.0.0.0" if os.environ.get("BENTOML_CONTAINERIZED") == "true" else DEFAULT_HOST},
        "metrics": {"enabled": False},  # BentoML would make a label of every path that anyone asks for
        "logging": {"access": {"enabled": False}},
    }
    if "tracing" not in config:  # with no exporter too, BentoML would make a span for every token sent
        defaults["tracing"] = {"excluded_urls": ".*"}
    merged = defaults | {
        key: {**defaults[key], **value} if isinstance(defaults.get(key), dict) else value
        for key, value in config.items()
    }
    built = bentoml.service(**merged)(type(name or runners[0].runnable.__name__, (), routes | _hooks(lifecycle)))
    apps = [_observation(group), *([app] if app else [])]
    for each in apps:
        built.mount_asgi_app(each)
    if settings.cors_origins:
        options = {
            "allow_methods": ["GET", "POST"],
            "allow_headers": ["*"],
            "expose_headers": ["X-Request-ID", "Retry-After"],
        }
        built.add_asgi_middleware(CORSMiddleware, allow_origins=settings.cors_origins, **options)
    paths = {route.route for route in routes.values()} | {
        getattr(route, "path", "") for each in apps for route in each.routes
    }
    built.add_asgi_middleware(Gate, lifecycle=lifecycle, routes=paths)
    return built


def _routes(runners: list[Runner], pipelines: list[Callable[..., Any]]) -> dict[str, Any]:
    if idle := [runner.runnable.__name__ for runner in runners if not methods(runner.runnable)]:
        raise StartupError(f"{idle[0]} has nothing to serve: mark its methods with @bentobelt.method")
    served = [
        (runner, key, method) for runner in runners for key, method in methods(runner.runnable).items() if method.route
    ]
    uses = Counter([*RESERVED, *(key for _, key, _ in served), *(pipeline.__name__ for pipeline in pipelines)])
    routes = [native_route(each.__name__, f"/{each.__name__}", each, each, is_pipeline=True) for each in pipelines]
    for runner, key, method in served:
        path = [re.sub(r"\W", "_", runner.name), key] if uses[key] > 1 else [key]
        target = getattr(runner, key).async_stream if method.streams else getattr(runner, key).async_run
        routes.append(native_route("_".join(path), "/" + "/".join(path), method.function, target, is_pipeline=False))
    for names in ([runner.name for runner in runners], [*RESERVED, *(route.name for route in routes)]):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise StartupError(f"the name {repeated[0]!r} is used twice in one service")
    return {route.name: route for route in routes}


def _hooks(lifecycle: Lifecycle) -> dict[str, Any]:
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


def _observation(group: RunnerGroup) -> Starlette:
    page = files(__package__).joinpath("live.html").read_text("utf-8")

    async def live(_: Request) -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})

    async def status(_: Request) -> Response:
        return json_response(group.status())

    def exposition(_: Request) -> Response:
        collectors: list[Any] = [prometheus_client.REGISTRY, metrics.Gauges(group.status())]
        return Response(
            b"".join(map(prometheus_client.generate_latest, collectors)), media_type="text/plain; version=0.0.4"
        )

    return Starlette(routes=[Route("/live", live), Route("/status", status), Route("/metrics", exposition)])
