"""The service of Runnables and pipelines. The service class holds no model: those are in the replicas."""

import inspect
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.applications import Starlette

from bentobelt import machine
from bentobelt.address import DEFAULT_HOST
from bentobelt.errors import StartupError
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.runnable import GUARD
from bentobelt.runtime.spec import Balance
from bentobelt.serving.bentoml.assembly import Assembled, assemble, laid_over, own_members
from bentobelt.serving.bentoml.marks import APP_LISTS, dependency_names, hook_names, model_names
from bentobelt.serving.bentoml.routes import native_endpoints
from bentobelt.serving.changes import Changes
from bentobelt.serving.http.route_overrides import drop_overridden
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.settings import Settings

UNANSWERED = ("__is_ready__", "__is_alive__", "__metrics__", "__command__")


def runnable_service(
    served_models: Sequence[ServedModel],
    pipelines: Sequence[Callable[..., Any]],
    name: str | None,
    replicas: int | None,
    balance: Balance | None,
    app: Starlette | None,
    settings: Settings,
    config: Mapping[str, Any],
) -> Assembled:
    machine.shorten_openmp_waits()
    settings = _allowing_for_tasks(settings, served_models)
    group = RunnerGroup(served_models, settings, replicas, balance)
    group.check_names()
    lifecycle = Lifecycle(group, is_only_worker=config.get("workers", 1) == 1)
    new_changes = getattr(getattr(app, "state", None), "bentobelt_changes", Changes)
    starting = threading.Lock()

    def start_unserved() -> None:
        with starting:
            if lifecycle.is_idle and not group.is_started:
                group.start()

    endpoints = native_endpoints(served_models, pipelines, start_unserved)
    members: dict[str, Any] = {}
    for index, served in enumerate(served_models):
        _declare(members, served.spec.runnable, suffix=f"_{index}")
    if len(served_models) == 1:
        members = _for_views(served_models[0]) | members
    members |= endpoints | own_members(lifecycle)
    service_class = type(name or served_models[0].spec.runnable.__name__, (), members)
    arguments = laid_over(_defaults(config, settings), config)
    service = assemble(service_class, arguments, lifecycle, new_changes(group), Assembled)
    service.opens_on_live_page = True
    if app:
        drop_overridden(app, {endpoint.api.route for endpoint in endpoints.values()})
        service.mount_asgi_app(app)
        service.opens_spec = True
    return service


def _allowing_for_tasks(settings: Settings, served_models: Sequence[ServedModel]) -> Settings:
    """A task may take any time, so its thread is not taken for stuck unless the settings say when."""
    has_tasks = any(
        method.api and method.api.is_task for served in served_models for method in served.spec.methods.values()
    )
    if has_tasks and "stuck_s" not in settings.model_fields_set:
        return settings.model_copy(update={"stuck_s": float("inf")})
    return settings


def _declare(members: dict[str, Any], runnable: type, suffix: str) -> None:
    """Give the service class what BentoML looks for on it: models, dependencies, apps, deployment hooks."""
    for name in UNANSWERED:
        if hasattr(runnable, name):
            raise StartupError(f"{runnable.__name__}.{name}: a Runnable cannot have it, but a plain class can")
    for name in {*model_names(runnable), *dependency_names(runnable), *hook_names(runnable, "deployment")} - {GUARD}:
        member = inspect.getattr_static(runnable, name)
        if members.setdefault(name, member) is not member:
            members[name + suffix] = member
    for name in APP_LISTS:
        if apps := getattr(runnable, name, None):
            known = members.setdefault(name, [])
            known += [each for each in apps if each not in known]


def _for_views(served: ServedModel) -> dict[str, Any]:
    """A FastAPI view has an instance of the service class as `self`, which shows the first replica's attributes."""
    runnable = served.spec.runnable
    hooks = {*hook_names(runnable, "startup"), *hook_names(runnable, "shutdown")}

    def look_up(_: object, name: str) -> Any:
        if name.startswith("__") or not served.replicas:
            raise AttributeError(name)
        return getattr(served.replicas[0].instance, name)

    members: dict[str, Any] = {"__getattr__": look_up}
    for name, member in vars(runnable).items():
        if inspect.isfunction(member) and not name.startswith("_") and name not in (*hooks, *served.spec.methods):
            members[name] = member  # `bentoml.asgi_app` looks for views among these
    return members


def _defaults(config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    is_in_image = os.environ.get("BENTOML_CONTAINERIZED") == "true"
    defaults: dict[str, Any] = {
        "workers": 1,  # connections stick to workers, and each would load every replica
        "traffic": {"timeout": settings.timeout_s + 5},  # ours comes first
        # In a Bento's image, loopback would be out of everyone's reach.
        "http": {"host": "0.0.0.0" if is_in_image else DEFAULT_HOST},
        "metrics": {"enabled": False},  # BentoML would make a label of every path that anyone asks for
        "logging": {"access": {"enabled": False}},
    }
    if "tracing" not in config:  # with no exporter too, BentoML would make a span for every request
        defaults["tracing"] = {"excluded_urls": ".*"}
    return defaults
