"""Building the service. BentoML still makes the instance and runs its hooks, and only calls take another way."""

import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import bentoml
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.resource import CpuResource
from starlette.applications import Starlette

from bentobelt.errors import StartupError
from bentobelt.runtime.calls.threads import SharedThreads
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.replicas.processes.host import Host
from bentobelt.runtime.runner_method import RunnerMethod
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.serving.bentoml.assembly import Assembled, assemble, own_members
from bentobelt.serving.bentoml.class_service import worker
from bentobelt.serving.bentoml.class_service.front import front_app
from bentobelt.serving.bentoml.class_service.gate import ClassGate
from bentobelt.serving.bentoml.class_service.methods import declared_methods, for_lanes
from bentobelt.serving.bentoml.endpoints import Endpoint
from bentobelt.serving.bentoml.image import with_bentobelt
from bentobelt.serving.bentoml.marks import APP_LISTS
from bentobelt.serving.bentoml.routes import awaitable, describe
from bentobelt.serving.changes import Changes
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.settings import Settings

logger = logging.getLogger("bentoml.bentobelt")  # under BentoML's, which alone is set up where we do not serve

DEFAULTS = {"stuck_s": math.inf, "drain_s": 86400}  # as BentoML has them
BODY_LIMITS = {"max_body_bytes": 256 * 2**20, "max_upload_bytes": 2 * 2**30}


class ClassService(Assembled):
    workers: int
    batchable_routes: frozenset[str]

    def schema(self) -> dict[str, Any]:
        """BentoML has been told that none is batchable, so that it leaves the batching to us."""
        schema: dict[str, Any] = super().schema()
        for route in schema["routes"]:
            route["batchable"] = route["name"] in self.batchable_routes
        return schema

    def server_app(self, is_main: bool) -> Starlette:
        """Outside `bentoml serve` there is one instance, as under BentoML."""
        self.inject_config()
        if BentoMLContainer.config.services[self.name].workers.get() != 1:  # its own configuration overrides ours
            self.lifecycle.is_only_worker = False
        elif self.workers > 1 and self.lifecycle.worker_command:
            return front_app(self, self.workers, is_main)
        return super().server_app(is_main)

    def serve_as_worker(self, host: Host, is_main: bool) -> None:
        worker.serve(self, host, self.workers, is_main)


def class_service(
    users_class: type,
    name: str | None,
    replicas: int | None,
    balance: Balance | None,
    settings: Settings,
    config: Mapping[str, Any],
) -> Any:
    name = name or users_class.__name__
    arguments = {**config, "name": name}
    if config.get("image", True):
        arguments["image"] = with_bentobelt(config.get("image"))
    if config.get("cmd") or hasattr(users_class, "__command__"):
        return _passed_through(users_class, settings, arguments)

    declared = declared_methods(users_class)
    workers = settings.replicas or replicas or _count(config.get("workers"))
    if workers > 1 and any(method.count_tokens for method in declared.values()):
        raise StartupError(f"{name}: count_tokens needs the instance, so it cannot go with several workers")
    traffic = config.get("traffic", {})
    timeout = settings.timeout_s if "timeout_s" in settings.model_fields_set else traffic.get("timeout")
    arguments |= {"workers": 1, "traffic": {**traffic, "timeout": timeout or settings.timeout_s}}
    settings = _with_defaults(settings)

    threads = SharedThreads(config.get("threads") or 1)
    instances: list[Any] = [None]
    methods = for_lanes(name, declared, threads, settings.max_waiting)
    served = ServedModel(
        RunnerSpec(users_class, name, {}, methods, 1, balance, adopted=instances, shared_threads=threads)
    )
    group = RunnerGroup([served], settings)
    group.check_names()
    lifecycle = Lifecycle(group, is_only_worker=True)
    lifecycle.against_changes = "BentoML makes the instance of a plain class, so only a Runnable can be loaded anew"
    lifecycle.admits_while_draining = True  # since a call in progress may call the service again

    def adopt(instance: Any) -> None:
        instances[0] = instance
        threads.reset()

    members = _restated(users_class)
    for key, method in declared.items():
        if method.route:
            api = describe(method, method.function, [key])
            members[key] = Endpoint(key, api, awaitable(RunnerMethod(served, key), method), served, as_bentoml=True)
    inner = type(users_class)(users_class.__name__, (users_class,), members | own_members(lifecycle, users_class))
    service = assemble(inner, arguments, lifecycle, Changes(group), ClassService, ClassGate, adopt)
    service.workers = workers
    service.batchable_routes = frozenset(each.api.name for each in declared.values() if each.api and each.api.batchable)
    return service


def _passed_through(users_class: type, settings: Settings, arguments: Mapping[str, Any]) -> Any:
    name = arguments["name"]
    if settings.api_keys or settings.named_keys:
        raise StartupError(f"{name} runs a command of its own, which BentoML serves alone, so no key can be asked for")

    def say_so() -> None:
        logger.warning("%s runs a command of its own, so BentoML serves it alone, and no setting of ours holds", name)

    members = _restated(users_class) | {"_say_who_serves": bentoml.on_deployment(say_so)}
    return bentoml.service(**arguments)(type(users_class)(users_class.__name__, (users_class,), members))


def _count(workers: int | str | None) -> int:
    return int(CpuResource.from_system() if workers == "cpu_count" else workers or 1) or 1


def _with_defaults(settings: Settings) -> Settings:
    """A `max_body_bytes` that is set holds for uploads too."""
    given = settings.model_fields_set
    defaults: dict[str, Any] = {**DEFAULTS, **({} if "max_body_bytes" in given else BODY_LIMITS)}
    return settings.model_copy(update={name: value for name, value in defaults.items() if name not in given})


def _restated(users_class: type) -> dict[str, Any]:
    """What a subclass must have as its own: BentoML looks for views there, and deletes its lists of apps from there."""
    members: dict[str, Any] = {key: getattr(users_class, key) for key in ("__module__", "__qualname__", "__doc__")}
    for key in APP_LISTS:
        members[key] = getattr(users_class, key, [])
    for key, member in vars(users_class).items():
        if inspect.isfunction(member) and not key.startswith("__"):
            members[key] = member
    return members
