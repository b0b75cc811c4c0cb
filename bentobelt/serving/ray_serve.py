"""A service as a Ray Serve deployment. Each Ray replica runs all of it: runners, routes, keys and limits."""

import asyncio
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.settings import Settings
from bentobelt.settings.sources import PREFIX

NUMBERS = {"num_replicas": int, "max_ongoing_requests": int, "num_cpus": float, "num_gpus": float}
AGAINST_CHANGES = "under Ray Serve a change would reach only one replica, so change the settings and deploy again"


def ray_app(arguments: Mapping[str, Any]) -> Any:
    """An application for `serve.run`, or for `serve run bentobelt:ray_app num_replicas=2`.

    `service` is its import path, by default "service:Service", and `num_cpus` and `num_gpus` are each replica's.
    The other arguments go to `serve.deployment`. BENTOBELT_* variables are passed on to the replicas.
    """
    from ray import serve

    settings = Settings()
    folder = os.getcwd()
    options = _with_numbers(arguments)
    module, _, name = options.pop("service", "service:Service").partition(":")
    resources = {key: options.pop(key) for key in ("num_cpus", "num_gpus") if key in options}
    variables = {key: value for key, value in os.environ.items() if key.startswith(PREFIX)}
    threads = settings.threads or max(1, int(resources.get("num_cpus", 1)))
    variables.setdefault(f"{PREFIX}THREADS", str(threads))

    def load() -> Any:
        # On another machine, Ray's working_dir has to bring the project.
        if os.path.isdir(folder) and module not in sys.modules:
            os.chdir(folder)
            sys.path.insert(0, folder)
        return getattr(importlib.import_module(module), name)

    def as_asgi() -> Any:
        service = load()
        service.lifecycle.against_changes = AGAINST_CHANGES
        return service.to_asgi()

    @serve.ingress(as_asgi)
    class Replica:
        async def check_health(self) -> None:
            """Ray sends no traffic until this first returns, and replaces a replica for which it raises."""
            lifecycle: Lifecycle = load().lifecycle
            while lifecycle.loading:
                await asyncio.sleep(0.1)
            if not lifecycle.alive:
                raise RuntimeError("a model could not be loaded, or its thread is stuck or dead")

    defaults: dict[str, Any] = {
        "name": "bentobelt",
        "max_ongoing_requests": settings.max_running + settings.max_waiting,  # so that requests wait in our queue
        "max_queued_requests": settings.max_waiting,
        "graceful_shutdown_timeout_s": settings.drain_s,
        "ray_actor_options": {"runtime_env": {"env_vars": variables}, **resources},
    }
    deployment = serve.deployment(**(defaults | options))(Replica)
    return deployment.bind()


def _with_numbers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`serve run` gives every argument as text."""
    options = dict(arguments)
    for key, number_type in NUMBERS.items():
        if key in options and options[key] != "auto":
            options[key] = number_type(options[key])
    return options
