"""A class with endpoints as a BentoML service: behind the gate, watched, and started and stopped with its models."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import anyio
import bentoml
import prometheus_client
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from bentobelt.runtime import tracing
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.runnable import GUARD
from bentobelt.serving import logs
from bentobelt.serving.admin import admin_routes
from bentobelt.serving.changes import Changes
from bentobelt.serving.gate import Gate
from bentobelt.serving.keys import own_key
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.metrics import Gauges
from bentobelt.serving.observation import observation_app
from bentobelt.serving.pages import LIVE, rehouse_index
from bentobelt.serving.paths import settle_paths
from bentobelt.serving.supervisor import give_up, supervise
from bentobelt.serving.yielding import path_of
from bentobelt.settings import Settings

Around = Callable[[Any], AbstractAsyncContextManager[None]]  # given the service's instance, spans its lifecycle


class Assembled(bentoml.Service):  # type: ignore[misc]
    """`inner` is a class with the members that `own_members` gives."""

    observation: Starlette
    own_settings: Settings
    opens_spec = False
    opens_on_live_page = False
    batchable_routes: frozenset[str] = frozenset()

    def schema(self) -> dict[str, Any]:
        """BentoML has been told that none is batchable, so that it leaves the batching to us."""
        schema: dict[str, Any] = super().schema()
        for route in schema["routes"]:
            route["batchable"] = route["name"] in self.batchable_routes
        return schema

    def to_asgi(self, is_main: bool = True) -> Any:
        logs.configure(self.own_settings)
        paths = settle_paths(self, self.observation, self.opens_spec)
        try:
            app = super().to_asgi(is_main)
        except Exception:
            give_up()
            raise
        live = next((route for route in self.observation.routes if path_of(route) == LIVE), None)
        rehouse_index(app, live.endpoint if isinstance(live, Route) and self.opens_on_live_page else None)
        middlewares = {getattr(each.cls, "__name__", ""): each.kwargs for each in app.user_middleware}
        telemetry = middlewares["OpenTelemetryMiddleware"]
        telemetry["exclude_spans"] = ["send", "receive"]  # or every token would have a span
        tracer = telemetry["tracer_provider"].get_tracer(tracing.SCOPE)
        # A service that another depends on is called by BentoML alone, which has no key to give.
        middlewares[Gate.__name__].update(paths=paths, tracer=tracer, asks_for_keys=is_main)
        return app


def assemble(
    inner: type, config: Mapping[str, Any], lifecycle: Lifecycle, changes: Changes, around: Around = nullcontext
) -> Assembled:
    """`config` is for `bentoml.service`."""
    settings = lifecycle.settings
    key_for_itself = own_key()

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        """BentoML enters it once the instance has its clients, and leaves it before the shutdown hooks."""
        instance = bentoml.get_current_service()
        changes.restore(inner.__name__)
        if settings.api_keys or settings.named_keys:
            instance.to_async.default_headers["X-API-Key"] = key_for_itself
        async with around(instance):
            lifecycle.start()
            try:
                yield
            finally:
                await anyio.to_thread.run_sync(lifecycle.group.close)

    arguments = dict(config)
    if own_class := arguments.get("service_class"):
        arguments["service_class"] = type(own_class.__name__, (Assembled, own_class), {})
    service: Assembled = bentoml.service(**{"service_class": Assembled, **arguments})(inner)
    service.own_settings = settings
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
    service.add_asgi_middleware(Gate, lifecycle=lifecycle)
    return service


def own_members(lifecycle: Lifecycle, users_class: type = object) -> dict[str, Any]:
    """Those through which BentoML probes a service. Any of the same name that the user's class has is asked too."""

    async def ask(instance: Any, name: str, *args: Any, default: Any) -> Any:
        function = getattr(users_class, name, None)
        if function is None:
            return default
        call: Callable[..., Awaitable[Any]] = function
        if inspect.iscoroutinefunction(function):
            return await call(instance, *args)
        return await anyio.to_thread.run_sync(function, instance, *args)

    async def is_ready(instance: Any) -> bool:
        return lifecycle.ready and bool(await ask(instance, "__is_ready__", default=True))

    async def is_alive(instance: Any) -> bool:
        return lifecycle.alive and bool(await ask(instance, "__is_alive__", default=True))

    async def with_gauges(instance: Any, text: str) -> str:
        gauges: Any = Gauges(lifecycle.group.status())
        text += prometheus_client.generate_latest(gauges).decode()
        return str(await ask(instance, "__metrics__", text, default=text))

    def deploy() -> None:
        logs.configure(lifecycle.settings)
        supervise()

    return {
        GUARD: None,
        "_lifecycle": lifecycle,
        "_supervise": bentoml.on_deployment(deploy),
        "__is_ready__": is_ready,
        "__is_alive__": is_alive,
        "__metrics__": with_gauges,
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


def allowing_for_tasks(settings: Settings, methods: list[Method]) -> Settings:
    """A task may take any time, so its thread is not taken for stuck unless the settings say when."""
    has_tasks = any(method.api and method.api.is_task for method in methods)
    if has_tasks and "stuck_s" not in settings.model_fields_set:
        return settings.model_copy(update={"stuck_s": float("inf")})
    return settings
