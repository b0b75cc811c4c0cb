"""A Runnable's replicas, and the four ways to call them."""

import itertools
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self

from bentobelt.errors import Unavailable
from bentobelt.runtime.call import END, Call
from bentobelt.runtime.meters import Meter
from bentobelt.runtime.pipelines import stage
from bentobelt.runtime.runnable import Method, Runnable, methods
from bentobelt.settings import Settings

if TYPE_CHECKING:
    from bentobelt.runtime.group import RunnerGroup
    from bentobelt.runtime.replica import Replica

Balance = Literal["round_robin", "least_loaded"]


class Runner:
    """Runs a Runnable in this process, from `with` or as part of a service. Its methods are its attributes.

    `init` holds the arguments of the Runnable's `__init__`. Settings override `replicas` and `balance`.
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
    ) -> None:
        if not (isinstance(runnable, type) and issubclass(runnable, Runnable)):
            raise TypeError(f"{runnable!r} is not a subclass of bentobelt.Runnable")
        if (replicas is not None and replicas < 1) or balance not in (None, "round_robin", "least_loaded"):
            raise ValueError("replicas must be 1 or more, and balance 'round_robin' or 'least_loaded'")
        self.runnable, self.name = runnable, name or runnable.__name__
        self._init, self._count, self._balance, self._settings = init or {}, replicas, balance, settings
        self._methods = methods(runnable)
        self._replicas: list[Replica] = []
        self._turns = itertools.count()
        self._group: RunnerGroup | None = None
        for key, method in self._methods.items():
            if key in vars(self):
                raise TypeError(f"{runnable.__name__}.{key}: a method cannot have this name")
            setattr(self, key, RunnerMethod(self, key, method))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> "RunnerMethod": ...

    def __enter__(self) -> Self:
        from bentobelt.runtime.group import RunnerGroup

        self._group = RunnerGroup([self], self._settings or Settings())
        self._group.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._group:
            self._group.close()

    def _pick(self) -> "Replica":
        healthy = [replica for replica in self._replicas if not replica.trouble]
        if not healthy:
            trouble = self._replicas[0].trouble if self._replicas else "it is not running"
            raise Unavailable(f"{self.name} is unavailable: {trouble}")
        if len(healthy) == 1:
            return healthy[0]
        turn = next(self._turns) % len(healthy)
        if self._balance == "round_robin":
            return healthy[turn]
        return min(healthy[turn:] + healthy[:turn], key=lambda replica: replica.load)


class RunnerMethod:
    """A stream starts when it is first read. Closing it, or cancelling an async call, cancels the work."""

    def __init__(self, runner: Runner, name: str, method: Method) -> None:
        self._runner, self._name, self._method = runner, name, method

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self._call(False, args, kwargs) as call:
            result = call.read()
            call.read()
            return result

    async def async_run(self, *args: Any, **kwargs: Any) -> Any:
        with self._call(False, args, kwargs) as call:
            result = await call.async_read()
            await call.async_read()
            return result

    def stream(self, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        with self._call(True, args, kwargs) as call:
            while (item := call.read()) is not END:
                yield item

    async def async_stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        with self._call(True, args, kwargs) as call:
            while (item := await call.async_read()) is not END:
                yield item

    @contextmanager
    def _call(self, streaming: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
        runner, name = self._runner, self._name
        if streaming != self._method.streams:
            verbs = "stream or async_stream" if self._method.streams else "run or async_run"
            raise TypeError(f"call {runner.name}.{name} with {verbs}")
        call, replica = Call(self._method, args, kwargs), None
        try:
            with stage(f"{runner.name}.{name}"):
                replica = runner._pick()
                replica.submit(name, call)
                yield call
        except Exception as error:
            Meter(runner.name, name).error(error)
            raise
        finally:
            call.cancel()
            if replica:
                replica.calls.discard(call)
