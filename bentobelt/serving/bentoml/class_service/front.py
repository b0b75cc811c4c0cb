"""The app of the server's process, for a plain class with several workers. It has no instance of that class."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware

from bentobelt.runtime.declaration import Method
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.runner_method import RunnerMethod
from bentobelt.serving.bentoml.assembly import Assembled, assemble, gate_position, own_members
from bentobelt.serving.bentoml.class_service.forwarding import Forwarding, Routes, Target
from bentobelt.serving.bentoml.class_service.gate import ClassGate
from bentobelt.serving.bentoml.class_service.routing import METRICS, TASK, batched_in_front, front_lanes, request_lane
from bentobelt.serving.bentoml.endpoints import Endpoint
from bentobelt.serving.bentoml.paths import PROBES, TASK_STARTS, prefix_of, settle_paths
from bentobelt.serving.changes import Changes
from bentobelt.serving.http.route_overrides import path_of
from bentobelt.serving.lifecycle import Lifecycle


def front_app(service: Assembled, workers: int, is_main: bool) -> Starlette:
    """It has BentoML's metrics, access log and limits, our gate, and the routes of the methods that it batches."""
    settings = service.lifecycle.settings
    (own,) = service.lifecycle.group.served_models
    methods = own.spec.methods_under(settings)
    after_gate = gate_position(kind for kind, _ in service.middlewares) + 1
    users_middleware = service.middlewares[after_gate:]
    batched = batched_in_front(service, methods, has_middleware=bool(users_middleware))
    lanes = front_lanes(methods, batched, settings.max_waiting)
    served = ServedModel(replace(own.spec, methods=lanes, adopted=[None] * workers, in_processes=True))
    lifecycle = Lifecycle(RunnerGroup([served], settings), is_only_worker=True)
    lifecycle.against_changes = service.lifecycle.against_changes
    lifecycle.worker_command = service.lifecycle.worker_command
    lifecycle.admits_while_draining = True

    members = own_members(lifecycle, _asking_a_worker(served) if hasattr(own.spec.runnable, "__metrics__") else object)
    for name in batched:
        members[name] = Endpoint(
            name, service.apis[name], RunnerMethod(served, name).async_run, served, as_bentoml=True
        )
    config = {**service.config, "name": service.name, "path_prefix": service.path_prefix}
    inner = type(service.inner.__name__, (), members)
    front = assemble(inner, config, lifecycle, Changes(lifecycle.group), Assembled, ClassGate)
    front.context = service.context
    front.middlewares += users_middleware  # which may guard /metrics

    app = front.gated_app(is_main, settle_paths(service, front.observation, opens_spec=False))
    prefix = prefix_of(service)
    own_paths = {prefix + path_of(route) for route in front.observation.routes}
    own_paths.update(path_of(route) for route in app.routes if getattr(route, "name", None) == "metrics")
    routes = Routes(_targets(service, methods, batched), own_paths, {prefix + path for path in PROBES})
    position = gate_position(each.cls for each in app.user_middleware) + 1
    app.user_middleware.insert(position, Middleware(Forwarding, lifecycle=lifecycle, served=served, routes=routes))
    return app


def _targets(service: Assembled, methods: Mapping[str, Method], batched: Set[str]) -> dict[str, Target]:
    targets = {}
    for name, api in service.apis.items():
        method = methods[name]
        path = prefix_of(service) + api.route
        lane = request_lane(name, method)
        targets[path] = Target(name, lane, name in batched, method.streams, bool(method.cancellable))
        if api.is_task:
            targets |= {path + ending: Target(name, name + TASK) for ending in TASK_STARTS}
    return targets


def _asking_a_worker(served: ServedModel) -> type:
    class Metrics:
        async def __metrics__(self, text: str) -> Any:
            is_up = served.pool is not None and served.pool.ready
            return await RunnerMethod(served, METRICS).async_run(text) if is_up else text

    return Metrics
