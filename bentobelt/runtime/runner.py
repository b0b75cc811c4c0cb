"""The handle on a Runnable's replicas."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, get_args

from bentobelt.runtime.declaration import methods
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.runner_method import RunnerMethod
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.serving.bentoml.marks import dependency_names
from bentobelt.settings import Settings


class Runner:
    """Runs a Runnable, from `with` or as part of a service. Its methods are its attributes.

    `init` holds the arguments of the Runnable's `__init__`. Settings override `replicas` and `balance`.
    `memory` is the bytes that a replica takes. Without it, they are told from a Model, or measured at the first load.
    """

    def __init__(
        self,
        runnable: type[Runnable],
        *,
        init: Mapping[str, Any] | None = None,
        name: str | None = None,
        replicas: int | None = None,
        balance: Balance | None = None,
        settings: Settings | None = None,
        memory: int | None = None,
    ) -> None:
        if not (isinstance(runnable, type) and issubclass(runnable, Runnable)):
            raise TypeError(f"{runnable!r} is not a subclass of bentobelt.Runnable")
        too_few = replicas is not None and replicas < 1
        unknown_balance = balance is not None and balance not in get_args(Balance)
        if too_few or unknown_balance:
            raise ValueError("replicas must be 1 or more, and balance 'round_robin' or 'least_loaded'")
        if memory is not None and not (isinstance(memory, int) and memory >= 0):
            raise ValueError(f"memory must be a whole number of bytes, not {memory!r}")
        self.runnable = runnable
        self.name = name or runnable.__name__
        spec = RunnerSpec(
            runnable,
            self.name,
            init or {},
            methods(runnable),
            replicas,
            balance,
            settings,
            runnable.thread_safe,
            in_processes=runnable.process_replicas,
            memory=memory,
        )
        _check(spec)
        self._served = ServedModel(spec)
        self._group: RunnerGroup | None = None  # its own, from `with`. In a service, it is part of the service's
        for method_name in spec.methods:
            if hasattr(self, method_name):
                raise TypeError(f"{runnable.__name__}.{method_name}: a method cannot have this name")
            setattr(self, method_name, RunnerMethod(self._served, method_name))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> "RunnerMethod": ...

    def __enter__(self) -> Self:
        self._group = RunnerGroup([self._served], self._served.spec.settings or Settings())
        self._group.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._group:
            self._group.close()


def _check(spec: RunnerSpec) -> None:
    owner = spec.runnable.__name__
    for name, method in spec.methods.items():
        if method.cancellable is False:
            raise TypeError(
                f"{owner}.{name}: cancellable=False is for a plain class, and a Runnable's calls always are"
            )
    if not spec.in_processes:
        return
    obstacles = {
        "a method with a bentoml.Context": any(each.context_parameter for each in spec.methods.values()),
        "count_tokens": any(each.count_tokens for each in spec.methods.values()),
        "bentoml.depends": bool(dependency_names(spec.runnable)),
        "a LanguageModel, whose engine has a process of its own where that helps": spec.runnable._has_engine,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise TypeError(f"{owner}: process_replicas cannot go with {obstacle}")


def served_model_of(runner: Runner) -> ServedModel:
    """For a group to start. It is no attribute, since a Runner's public names belong to its Runnable's methods."""
    return runner._served
