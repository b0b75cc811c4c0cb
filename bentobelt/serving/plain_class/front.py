"""The app of the server's process, for a plain class with several workers. It has no instance of that class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware

from bentobelt.runtime.declaration import Method
from bentobelt.runtime.entry import Entry
from bentobelt.runtime.group import RunnerGroup
from bentobelt.runtime.runner_method import RunnerMethod
from bentobelt.serving.assembly import Assembled, assemble, is_gate, own_members
from bentobelt.serving.changes import Changes
from bentobelt.serving.endpoints import Endpoint
from bentobelt.serving.gate import Gate
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.paths import PROBES, TASK_STARTS, prefix_of, settle_paths
from bentobelt.serving.plain_class.forwarding import Forwarding, Routes, Target
from bentobelt.serving.plain_class.gate import PlainGate
from bentobelt.serving.plain_class.routing import METRICS, TASK, front_lanes, is_batched_in_front, request_lane
from bentobelt.serving.yielding import path_of


def front_app(service: Assembled, workers: int, is_main: bool) -> Starlette:
    """It has BentoML's metrics, access log and limits, our gate, and the routes of the methods that it batches."""
    settings = service.lifecycle.settings
    (own,) = service.lifecycle.group.entries
    methods = own.spec.methods_under(settings)
    lanes = front_lanes(methods, settings.max_waiting)
    entry = Entry(replace(own.spec, methods=lanes, adopted=[None] * workers, in_processes=True))
    lifecycle = Lifecycle(RunnerGroup([entry], settings), settings, is_only_worker=True)
    lifecycle.against_changes = service.lifecycle.against_changes
    lifecycle.worker_command = service.lifecycle.worker_command
    lifecycle.admits_while_draining = True

    members = own_members(lifecycle, _asking_a_worker(entry) if hasattr(own.spec.runnable, "__metrics__") else object)
    for name, method in methods.items():
        if method.route and is_batched_in_front(method):
            members[name] = Endpoint(name, service.apis[name], RunnerMethod(entry, name).async_run, entry, stock=True)
    config = {**service.config, "name": service.name, "path_prefix": service.path_prefix}
    inner = type(service.inner.__name__, (), members)
    front = assemble(inner, config, lifecycle, Changes(lifecycle.group), Assembled, PlainGate)
    front.context = service.context
    after_gate = next(index for index, (kind, _) in enumerate(service.middlewares) if _is_gate(kind)) + 1
    front.middlewares += service.middlewares[after_gate:]  # the user's

    app = front.gated_app(is_main, settle_paths(service, front.observation, opens_spec=False))
    prefix = prefix_of(service)
    own_paths = {prefix + path_of(route) for route in front.observation.routes}
    own_paths.update(path_of(route) for route in app.routes if getattr(route, "name", None) == "metrics")
    routes = Routes(_targets(service, methods), own_paths, {prefix + path for path in PROBES})
    position = next(index for index, each in enumerate(app.user_middleware) if is_gate(each)) + 1
    app.user_middleware.insert(position, Middleware(Forwarding, lifecycle, entry, routes))
    return app


def _is_gate(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Gate)


def _targets(service: Assembled, methods: Mapping[str, Method]) -> dict[str, Target]:
    targets = {}
    for name, api in service.apis.items():
        method = methods[name]
        path = prefix_of(service) + api.route
        lane = request_lane(name, method)
        targets[path] = Target(name, lane, is_batched_in_front(method), method.streams, bool(method.cancellable))
        if api.is_task:
            targets |= {path + ending: Target(name, name + TASK) for ending in TASK_STARTS}
    return targets


def _asking_a_worker(entry: Entry) -> type:
    class Metrics:
        async def __metrics__(self, text: str) -> Any:
            is_up = entry.pool is not None and entry.pool.ready
            return await RunnerMethod(entry, METRICS).async_run(text) if is_up else text

    return Metrics
