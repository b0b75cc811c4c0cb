"""A class with endpoints as a BentoML service: behind the gate, watched, and started and stopped with its models."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
import bentoml
import prometheus_client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from bentobelt.runtime.replicas.processes import host
from bentobelt.runtime.runnable import GUARD
from bentobelt.runtime.telemetry import tracing
from bentobelt.serving import logs
from bentobelt.serving.admin import admin_routes
from bentobelt.serving.bentoml.paths import Paths, settle_paths
from bentobelt.serving.bentoml.supervisor import give_up, supervise
from bentobelt.serving.bentoml.workers import worker_command
from bentobelt.serving.changes import Changes
from bentobelt.serving.http.gate import Gate
from bentobelt.serving.http.keys import own_key
from bentobelt.serving.http.metrics import Gauges
from bentobelt.serving.http.route_overrides import path_of
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.live.pages import LIVE, rehouse_index
from bentobelt.serving.observation import observation_app

Kind = TypeVar("Kind", bound="Assembled")


class Assembled(bentoml.Service):  # type: ignore[misc]
    """`inner` is a class with the members that `own_members` gives."""

    observation: Starlette
    lifecycle: Lifecycle
    opens_spec = False
    opens_on_live_page = False

    def to_asgi(self, is_main: bool = True) -> Any:
        """In a worker process, it serves that worker's replica and does not return."""
        logs.configure(self.lifecycle.settings)
        if host.is_worker():
            self.serve_as_worker(host.Host(), is_main)
        self.lifecycle.worker_command = worker_command(self)
        return self.server_app(is_main)

    def serve_as_worker(self, worker: host.Host, is_main: bool) -> None:
        host.host_runnable(worker)

    def server_app(self, is_main: bool) -> Starlette:
        return self.gated_app(is_main, settle_paths(self, self.observation, self.opens_spec))

    def gated_app(self, is_main: bool, paths: Paths) -> Starlette:
        try:
            app: Starlette = super().to_asgi(is_main)
        except Exception:
            give_up()
            raise
        live = next((route for route in self.observation.routes if path_of(route) == LIVE), None)
        rehouse_index(app, live.endpoint if isinstance(live, Route) and self.opens_on_live_page else None)
        telemetry: Any = next(each.kwargs for each in app.user_middleware if name_of(each) == "OpenTelemetryMiddleware")
        telemetry["exclude_spans"] = ["send", "receive"]  # or every token would have a span
        tracer = telemetry["tracer_provider"].get_tracer(tracing.SCOPE)
        # A service that another depends on is called by BentoML alone, which has no key to give.
        position = gate_position(each.cls for each in app.user_middleware)
        gate = app.user_middleware[position]
        has_access_log = any(name_of(each) == "AccessLogMiddleware" for each in app.user_middleware)
        gate.kwargs.update(paths=paths, tracer=tracer, asks_for_keys=is_main, has_access_log=has_access_log)
        # BentoML's is its last but one. Behind the gate, a preflight would need a key, and refusals be unreadable.
        if name_of(app.user_middleware[-2]) == "CORSMiddleware":
            cors = app.user_middleware.pop(-2)
            app.user_middleware.insert(position, cors)
        return app


def name_of(middleware: Middleware) -> str:
    return getattr(middleware.cls, "__name__", "")


def gate_position(kinds: Iterable[object]) -> int:
    """Among the classes of a list of middleware."""
    return next(index for index, kind in enumerate(kinds) if isinstance(kind, type) and issubclass(kind, Gate))


def assemble(
    inner: type,
    config: Mapping[str, Any],
    lifecycle: Lifecycle,
    changes: Changes,
    kind: type[Kind],
    gate: type[Gate] = Gate,
    adopt: Callable[[Any], None] = lambda instance: None,
) -> Kind:
    """`config` is for `bentoml.service`. `adopt` gets the service's instance before the models are started."""
    settings = lifecycle.settings
    key_for_itself = own_key()

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        """BentoML enters it once the instance has its clients, and leaves it before the shutdown hooks."""
        instance = bentoml.get_current_service()
        changes.restore(inner.__name__)
        if settings.api_keys or settings.named_keys:
            instance.to_async.default_headers["X-API-Key"] = key_for_itself
        adopt(instance)
        lifecycle.start()
        try:
            yield
        finally:
            await anyio.to_thread.run_sync(lifecycle.group.close)

    arguments = dict(config)
    if own_class := arguments.get("service_class"):
        arguments["service_class"] = type(own_class.__name__, (kind, own_class), {})
    service: Kind = bentoml.service(**{"service_class": kind, **arguments})(inner)
    service.lifecycle = lifecycle
    service.observation = observation_app(lifecycle, lifespan)
    service.observation.routes.extend(admin_routes(lifecycle, changes, inner.__name__))
    service.mount_asgi_app(service.observation)
    service.mount_apps.insert(0, service.mount_apps.pop())  # so that the other apps' lifespans lie within its own
    if settings.cors_origins:
        service.add_asgi_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After"],
        )
    service.add_asgi_middleware(gate, lifecycle=lifecycle)
    return service


def own_members(lifecycle: Lifecycle, users_class: type = object) -> dict[str, Any]:
    """Those through which BentoML probes a service. Any of the same name that the user's class has is asked too."""

    async def ask(instance: Any, name: str, *args: Any, default: Any) -> Any:
        function = getattr(users_class, name, None)
        if function is None:
            return default
        if inspect.iscoroutinefunction(function):
            return await function(instance, *args)
        return await anyio.to_thread.run_sync(function, instance, *args)

    async def is_ready(instance: Any) -> bool:
        return lifecycle.ready and bool(await ask(instance, "__is_ready__", default=True))

    async def is_alive(instance: Any) -> bool:
        return lifecycle.alive and bool(await ask(instance, "__is_alive__", default=True))

    async def with_gauges(instance: Any, text: str) -> str:
        gauges: Any = Gauges(lifecycle.group.status())
        text += prometheus_client.generate_latest(gauges).decode()
        return await users_metrics(instance, text)

    async def users_metrics(instance: Any, text: str) -> str:
        return str(await ask(instance, "__metrics__", text, default=text))

    def deploy() -> None:
        logs.configure(lifecycle.settings)
        supervise()

    return {
        GUARD: None,
        "_supervise": bentoml.on_deployment(deploy),
        "__is_ready__": is_ready,
        "__is_alive__": is_alive,
        "__metrics__": with_gauges,
        "_users_metrics": users_metrics,
    }


def laid_over(defaults: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `bentoml.service`. A section that the user gives is laid over ours, key by key."""
    merged = dict(defaults)
    for key, value in config.items():
        if isinstance(merged.get(key), dict):
            merged[key] = {**merged[key], **value}
        else:
            merged[key] = value
    return merged
