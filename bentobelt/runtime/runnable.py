"""What a user writes: a Runnable, and its methods."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload

import bentoml.legacy

from adaptive_batching import Batching
from bentobelt.memory import Need
from bentobelt.runtime.declaration import MARK, Method
from bentobelt.runtime.spec import ModelFiles, RunnerSpec
from bentobelt.serving.bentoml.marks import is_api, is_legacy

if TYPE_CHECKING:
    import torch

    from bentobelt.settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])
GUARD = "_bentobelt_guard"  # a member that our services leave out


@overload
def method(function: Function, /) -> Function: ...
@overload
def method(
    *,
    concurrency: int = 1,
    batch: Batching | None = None,
    rows: Sequence[str] = (),
    self_scheduled: bool = False,
    route: bool | str = True,
    count_tokens: Callable[..., int] | None = None,
    retry: bool = False,
    cancellable: bool | None = None,
) -> Callable[[Function], Function]: ...
def method(function: Any = None, /, **options: Any) -> Any:
    """Serve this method, which may be plain, a generator, async or an async generator.

    concurrency: how many of its calls, or batches, a replica has in progress at once. The rest wait.
    batch: group concurrent calls. The method takes rows first, and returns one result for each.
    rows: the names of the arguments that hold rows, side by side, if not just the first. Any other stays whole.
    self_scheduled: start every call at once, and leave it to the Runnable's `step` to queue and advance them.
    route: whether the service gives it an HTTP route, or that route's path.
    count_tokens: from the instance and a call's arguments to its input's tokens, for keys' limits and the metrics.
        It runs on any thread, before the call is queued.
    retry: for a `batchable=True` method that is a function of its rows: they may be reordered, and run again.
    cancellable: on a plain class, drop or stop a call whose client has left. A Runnable's always are.
    """

    here = inspect.currentframe()
    _guard_class(here and here.f_back)

    def mark(member: Any) -> Any:
        function = member.func if is_api(member) or is_legacy(member) else member
        sets_concurrency = not options or bool(options.keys() - {"retry", "cancellable"})
        setattr(function, MARK, Method(function, sets_concurrency=sets_concurrency, **options))
        return member

    return mark(function) if function else mark


def weighed_by(load: Callable[..., int]) -> Callable[[Function], Function]:
    """Above `method`: for `least_loaded`, a call counts as `load(*arguments)` calls."""

    def mark(function: Function) -> Function:
        setattr(function, MARK, replace(getattr(function, MARK), load=load))
        return function

    return mark


class Runnable(bentoml.legacy.Runnable):
    """A model, built once for each replica, on that replica's thread.

    `device`, `threads`, `settings` and its runner's `name` are set before `__init__` runs. Unless `thread_safe`
    is set, one thread runs all the methods, and calls take turns at each `yield` or `await`. With `process_replicas`,
    each replica is a worker process.
    """

    SUPPORTED_RESOURCES: tuple[str, ...] = ("nvidia.com/gpu", "cpu")
    SUPPORTS_CPU_MULTI_THREADING = True
    thread_safe: ClassVar[bool] = False
    process_replicas: ClassVar[bool] = False

    device: "torch.device"
    threads: int
    settings: "Settings"
    name: str
    precision: str  # of its weights, for the list of models, if it cares to say
    _memory_budget: int | None = None  # the bytes that the ledger lets it take
    _is_reload = False  # as its spec says
    _step_seconds = math.inf  # what the streams of other models can spare for its next step
    _has_engine: ClassVar[bool] = False
    _takes_adapters: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """BentoML's decorator has just filed this class's methods in a parent's table. Give each class its own."""
        super().__init_subclass__()
        for owner in cls.__mro__:
            if owner is Runnable:
                break
            if issubclass(owner, Runnable):
                owner.bentoml_runnable_methods__ = _legacy_members(owner) or None

    def step(self) -> float:
        """Advance the self-scheduled calls. Return the seconds to rest, which a new or ended call cuts short."""
        return math.inf

    def wake(self) -> None:
        """Cut the rest short, from a call that has new work for `step` after an await. The runtime replaces this."""

    def status(self) -> Mapping[str, Any]:
        """Figures on the self-scheduled calls, as of the last step. Called from any thread."""
        return {}

    @classmethod
    def _need(cls, spec: RunnerSpec, settings: "Settings", device: "torch.device", threads: int) -> Need | None:
        """The memory of a replica that is yet to be built. None if it must be measured."""
        size = sum(files._expected_bytes(device.type) for files in spec.model_files.values())
        return Need.exactly(size) if size else None

    @classmethod
    def _model_files(cls, spec: RunnerSpec, settings: "Settings") -> ModelFiles | None:
        """The checkpoint that it loads, if that is known."""
        return next(iter(spec.model_files.values()), None)

    def _adapter_states(self) -> Mapping[str, Mapping[str, str | None]]:
        """By name, the source of each adapter, and the `error` of one that could not be loaded. From any thread."""
        return {}

    def _held_bytes(self) -> int | None:
        """If it knows better than `_need` did."""
        return None

    def _release(self) -> None:
        """Let go of what would outlive the instance, since its thread may."""

    @classmethod
    def _reconcile_replicas(cls, instances: Sequence[Self]) -> None:
        """Called once all of a runner's replicas are built, so that they can agree on what each measured alone."""


def _legacy_members(runnable: type[Runnable]) -> dict[str, Any]:
    members = {name: inspect.getattr_static(runnable, name, None) for name in dir(runnable)}
    return {name: member for name, member in members.items() if is_legacy(member)}


def _guard_class(frame: FrameType | None) -> None:
    """Under `bentoml.service`, a marked method would be dropped unnoticed. So its class gets a hook that says so."""
    is_class_body = frame is not None and "__module__" in frame.f_locals and "__qualname__" in frame.f_locals
    if frame and is_class_body:
        name = frame.f_locals["__qualname__"]

        def refuse() -> None:
            sys.exit(f"bentobelt: {name} uses @bentobelt.method, so it needs @bentobelt.service, not @bentoml.service")

        frame.f_locals[GUARD] = bentoml.on_deployment(refuse)
