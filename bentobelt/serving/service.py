"""`bentobelt.service`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import bentoml.legacy
from starlette.applications import Starlette

from bentobelt.errors import StartupError
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.runner import Runner, entry_of
from bentobelt.runtime.spec import Balance
from bentobelt.serving.front import front_service
from bentobelt.serving.plain_class.service import plain_service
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
            built = plain_service(first, name, replicas, balance, settings, config)
            if app:
                built.mount_asgi_app(app)
            return built
        pipelines: list[Any] = [part for part in parts if _is_pipeline(part)]
        entries = [entry_of(_as_runner(part)) for part in parts if not _is_pipeline(part)]
        if not entries:
            raise TypeError("a service needs at least one Runnable or Runner")
        return front_service(entries, pipelines, name, replicas, balance, app, settings, config)
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None


def _is_pipeline(part: Any) -> bool:
    return inspect.iscoroutinefunction(part) or inspect.isasyncgenfunction(part)


def _as_runner(part: Any) -> Runner:
    return part if isinstance(part, Runner) else Runner(part)
