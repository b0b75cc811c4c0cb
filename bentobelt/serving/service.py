"""`bentobelt.service`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import bentoml.legacy
from starlette.applications import Starlette

from bentobelt.errors import StartupError
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.runner import Runner, served_model_of
from bentobelt.runtime.spec import Balance
from bentobelt.serving.bentoml.class_service.service import class_service
from bentobelt.serving.bentoml.runnable_service import runnable_service
from bentobelt.settings import Settings


def service(
    *parts: type[Runnable] | type | Runner | Callable[..., Any],
    name: str | None = None,
    replicas: int | None = None,
    balance: Balance | None = None,
    app: Starlette | None = None,
    settings: Settings | None = None,
    **config: Any,
) -> Any:
    """A BentoML service with a route for each method of each Runnable or Runner, and for each async function.

    It is also a class decorator, bare or with arguments, that can stand in place of `@bentoml.service`.

    A method's route is /METHOD, or /RUNNER/METHOD where several have that name. `app` is mounted behind the
    same keys and limits. `config` goes to `bentoml.service`. A bad setting ends the process with one line.
    """
    if not parts:
        return functools.partial(
            service, name=name, replicas=replicas, balance=balance, app=app, settings=settings, **config
        )
    first, *others = parts
    try:
        settings = settings or Settings()
        if isinstance(first, type) and not issubclass(first, bentoml.legacy.Runnable) and not others:
            built = class_service(first, name, replicas, balance, settings, config)
            if app:
                built.mount_asgi_app(app)
            return built
        pipelines: list[Any] = [part for part in parts if _is_pipeline(part)]
        served_models = [served_model_of(_as_runner(part)) for part in parts if not _is_pipeline(part)]
        if not served_models:
            raise TypeError("a service needs at least one Runnable or Runner")
        return runnable_service(served_models, pipelines, name, replicas, balance, app, settings, config)
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None


def _is_pipeline(part: Any) -> bool:
    return inspect.iscoroutinefunction(part) or inspect.isasyncgenfunction(part)


def _as_runner(part: Any) -> Runner:
    return part if isinstance(part, Runner) else Runner(part)
