"""What a user writes: a Runnable, and its methods."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar, overload

import bentoml.legacy

from adaptive_batching import Batching

if TYPE_CHECKING:
    import torch

    from bentobelt.settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])
MARK = "__bentobelt_method__"
SCALARS = ("str", "bytes", "int", "float", "bool")
LEGACY_MAX_BATCH_SIZE = 100  # BentoML's default


class BatchAxes(NamedTuple):
    """The `batch_dim` of a legacy `batchable=True` method."""

    inputs: int
    outputs: int


@dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    concurrency: int = 1
    batch: Batching | None = None
    self_scheduled: bool = False
    route: bool = True
    rows: Sequence[str] = ()  # the arguments that are batched; by default the first
    legacy_axes: BatchAxes | None = None
    load: Callable[..., int] | None = None  # from a call's arguments, to how many calls it counts as

    def __post_init__(self) -> None:
        name = self.function.__qualname__
        if not isinstance(self.concurrency, int) or self.concurrency < 1:
            raise ValueError(f"{name}: concurrency must be 1 or more, not {self.concurrency!r}")
        if isinstance(self.rows, str):
            object.__setattr__(self, "rows", (self.rows,))
        if self.batch:
            self._check_rows()
        elif self.rows:
            raise TypeError(f"{name}: rows names what is batched, so it needs batch=Batching(...)")
        if self.self_scheduled and (self.batch or not self.is_async or self.concurrency != 1):
            raise TypeError(f"{name}: a self-scheduled method is async, with no batch or concurrency")

    def _check_rows(self) -> None:
        name = self.function.__qualname__
        after_self = list(inspect.signature(self.function).parameters.values())[1:]
        parameters = {parameter.name: parameter for parameter in after_self}
        if self.streams or not parameters:
            raise TypeError(f"{name}: a batched method takes a list of rows and returns a list, so it cannot stream")
        if len(set(self.rows)) < len(self.rows):
            raise TypeError(f"{name}: rows names an argument twice")
        for row_name in self.rows or [after_self[0].name]:
            if row_name not in parameters:
                raise TypeError(f"{name}: rows names {row_name!r}, which is not one of its arguments")
            kind = inspect.formatannotation(parameters[row_name].annotation).strip("'")
            if kind in SCALARS and not self.legacy_axes:
                raise TypeError(f"{name}: a batched method takes many rows at once, so {row_name} must be list[{kind}]")

    @property
    def streams(self) -> bool:
        return inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function)

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.isasyncgenfunction(self.function)


@overload
def method(function: Function, /) -> Function: ...
@overload
def method(
    *,
    concurrency: int = 1,
    batch: Batching | None = None,
    rows: Sequence[str] = (),
    self_scheduled: bool = False,
    route: bool = True,
) -> Callable[[Function], Function]: ...
def method(function: Any = None, /, **options: Any) -> Any:
    """Serve this method, which may be plain, a generator, async or an async generator.

    concurrency: how many of its calls, or batches, a replica has in progress at once. The rest wait.
    batch: group concurrent calls. The method takes rows first, and returns one result for each.
    rows: the names of the arguments that hold rows, side by side, if not just the first. Any other stays whole.
    self_scheduled: start every call at once, and leave it to the Runnable's `step` to queue and advance them.
    route: whether the service gives it an HTTP route.
    """

    def mark(function: Function) -> Function:
        setattr(function, MARK, Method(function, **options))
        return function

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
    is set, one thread runs all the methods, and calls take turns at each `yield` or `await`.
    """

    SUPPORTED_RESOURCES: tuple[str, ...] = ("nvidia.com/gpu", "cpu")
    SUPPORTS_CPU_MULTI_THREADING = True
    thread_safe: ClassVar[bool] = False

    device: "torch.device"
    threads: int
    settings: "Settings"
    name: str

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

    def stir(self) -> None:
        """Cut the rest short, from a call that has new work for `step` after an await. The runtime replaces this."""

    def status(self) -> Mapping[str, Any]:
        """Figures on the self-scheduled calls, as of the last step. Called from any thread."""
        return {}

    @classmethod
    def _reconcile_replicas(cls, instances: Sequence[Self]) -> None:
        """Called once all of a runner's replicas are built, so that they can agree on what each measured alone."""


def _is_legacy(member: Any) -> bool:
    return type(member).__name__ == "RunnableMethod"


def _legacy_members(runnable: type[Runnable]) -> dict[str, Any]:
    members = {name: inspect.getattr_static(runnable, name, None) for name in dir(runnable)}
    return {name: member for name, member in members.items() if _is_legacy(member)}


def _from_legacy(member: Any) -> Method:
    if not member.config.batchable:
        return Method(member.func)
    input_axis, output_axis = member.config.batch_dim
    batch = Batching(max_size=LEGACY_MAX_BATCH_SIZE)
    return Method(member.func, batch=batch, legacy_axes=BatchAxes(input_axis, output_axis))


def methods(runnable: type[Runnable]) -> dict[str, Method]:
    """A subclass that overrides a method without marking it keeps the options that it had."""
    found: dict[str, Method] = {}
    for owner in reversed(runnable.__mro__):
        for name, member in vars(owner).items():
            if _is_legacy(member):
                found[name] = _from_legacy(member)
            elif inspect.isfunction(member):
                marked = getattr(member, MARK, None) or found.get(name)
                if marked:
                    found[name] = replace(marked, function=member)
    return found
