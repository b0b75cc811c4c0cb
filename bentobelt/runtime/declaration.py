"""What a class has declared, with our decorator or with any of BentoML's."""

import inspect
import typing
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import bentoml

from adaptive_batching import Batching
from adaptive_batching.rows import annotations
from bentobelt.serving.bentoml.marks import hook_names, is_api, is_legacy

MARK = "__bentobelt_method__"
SCALARS = ("str", "bytes", "int", "float", "bool")
LEGACY_MAX_BATCH_SIZE = 100  # BentoML's default
CONTEXT_NAMES = ("ctx", "context")  # BentoML fills no parameter of another name
READ_CHARACTERS = 2048  # most models read no further into a text


class BatchAxes(NamedTuple):
    """The `batch_dim` of a `batchable=True` method."""

    inputs: int
    outputs: int


AroundBatch = Callable[[Sequence[Context]], AbstractContextManager[None]]  # given the contexts of its calls


@dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    concurrency: int = 1
    batch: Batching | None = None
    self_scheduled: bool = False
    route: bool | str = True
    rows: Sequence[str] = ()  # the arguments that are batched; by default the first
    count_tokens: Callable[..., int] | None = None  # from the instance and a call's arguments
    legacy_axes: BatchAxes | None = None
    load: Callable[..., int] | None = None  # from a call's arguments, to how many calls it counts as
    api: Any = None  # what `bentoml.api` or `bentoml.task` made of it
    retry: bool = False  # if it is `batchable=True`
    cancellable: bool | None = None
    sets_concurrency: bool = False  # on a plain class, where it is otherwise BentoML's
    reads_ahead: bool = True  # its stream goes on before the last item has been dealt with
    # Whether it needs one of the threads that a plain class's methods share: for as long as its caller waits for a
    # reply, or after that, as a task and a generator do.
    shares_threads: Literal["before_reply", "after_reply"] | None = None
    batch_key: Callable[[], Any] | None = None  # only calls for which this is equal share a batch
    around_batch: AroundBatch | None = None  # with this, a batch runs in the context of its first call

    def __post_init__(self) -> None:
        name = self.function.__qualname__
        if not isinstance(self.concurrency, int) or self.concurrency < 1:
            raise ValueError(f"{name}: concurrency must be 1 or more, not {self.concurrency!r}")
        if isinstance(self.route, str) and not self.route.startswith("/"):
            raise ValueError(f"{name}: route must be True, False or a path that starts with /, not {self.route!r}")
        if isinstance(self.rows, str):
            object.__setattr__(self, "rows", (self.rows,))
        if self.batch:
            self._check_rows()
        elif self.rows:
            raise TypeError(f"{name}: rows names what is batched, so it needs batch=Batching(...)")
        if self.retry and self.batch:
            raise TypeError(f"{name}: retry is for batchable=True, and a Batching has a retry of its own")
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

    @property
    def context_parameter(self) -> str | None:
        """The one that takes a `bentoml.Context`."""
        if self.api:
            name: str | None = self.api.ctx_param
            return name
        return next((name for name, hint in annotations(self.function).items() if hint is bentoml.Context), None)


def methods(owner: type) -> dict[str, Method]:
    """A subclass that overrides a method without marking it keeps the options that it had."""
    found: dict[str, Method] = {}
    for each in reversed(owner.__mro__):
        for name, member in vars(each).items():
            if is_legacy(member):
                found[name] = _from_legacy(member)
            elif is_api(member):
                found[name] = _from_api(member)
            elif inspect.isfunction(member) and (marked := getattr(member, MARK, None) or found.get(name)):
                found[name] = replace(marked, function=member)
                _check_retry(found[name], batchable=False)
    return found


async def run_hooks(instance: object, moment: Literal["startup", "shutdown"]) -> None:
    for name in hook_names(type(instance), moment):
        result = getattr(instance, name)()
        if inspect.isawaitable(result):
            await result


def _from_legacy(member: Any) -> Method:
    method = replace(getattr(member.func, MARK, None) or Method(member.func), function=member.func)
    _check_retry(method, member.config.batchable)
    if method.batch or not member.config.batchable:  # if our decorator is on it too, that has the last word
        return method
    batch = Batching(max_size=LEGACY_MAX_BATCH_SIZE, retry=method.retry, keep_order=not method.retry)
    return replace(method, retry=False, batch=batch, legacy_axes=BatchAxes(*member.config.batch_dim))


def _check_retry(method: Method, batchable: bool) -> None:
    if method.retry and not batchable:
        raise TypeError(f"{method.function.__qualname__}: retry is for a method with batchable=True")


def _from_api(api: Any) -> Method:
    marked: Method = getattr(api.func, MARK, None) or Method(api.func)
    if marked.route is not True:
        raise TypeError(f"{api.func.__qualname__}: give its route to bentoml.api, and not to bentobelt.method")
    method = replace(marked, function=api.func, api=api)
    _check_retry(method, api.batchable)
    if method.batch or not api.batchable:
        return method
    parameters = [name for name in inspect.signature(api.func).parameters if name != api.ctx_param]
    rows = parameters[1:2]
    holds_texts = any(_is_list_of_texts(annotations(api.func).get(name)) for name in rows)
    batch = Batching(
        max_size=api.max_batch_size,
        target_latency_ms=api.max_latency_ms,
        length=_text_length if holds_texts else None,
        retry=method.retry,
        keep_order=not method.retry,
    )
    axes = BatchAxes(*api.batch_dim)
    return replace(method, retry=False, batch=batch, rows=rows, legacy_axes=axes if any(axes) else None)


def _is_list_of_texts(hint: Any) -> bool:
    return typing.get_origin(hint) in (list, Sequence) and typing.get_args(hint) == (str,)


def _text_length(text: str) -> int:
    return min(len(text), READ_CHARACTERS) + 8
