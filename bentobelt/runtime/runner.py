"""The handle on a Runnable's replicas, and the four ways to call a method."""

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, get_args

from bentobelt.runtime.call import END, Call
from bentobelt.runtime.declaration import methods
from bentobelt.runtime.entry import Entry, Lease
from bentobelt.runtime.group import RunnerGroup
from bentobelt.runtime.meters import Meter
from bentobelt.runtime.pipelines import stage
from bentobelt.runtime.pool import ReplicaPool
from bentobelt.runtime.replica import Replica
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.runtime.tracing import CallTrace
from bentobelt.settings import Settings


class Runner:
    """Runs a Runnable in this process, from `with` or as part of a service. Its methods are its attributes.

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
            memory=memory,
        )
        self._entry = Entry(spec)
        self._group: RunnerGroup | None = None  # its own, from `with`. In a service, it is part of the service's
        for method_name in spec.methods:
            if hasattr(self, method_name):
                raise TypeError(f"{runnable.__name__}.{method_name}: a method cannot have this name")
            setattr(self, method_name, RunnerMethod(self._entry, method_name))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> "RunnerMethod": ...

    def __enter__(self) -> Self:
        self._group = RunnerGroup([self._entry], self._entry.spec.settings or Settings())
        self._group.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._group:
            self._group.close()

    @property
    def _replicas(self) -> list[Replica]:
        return self._entry.replicas


def entry_of(runner: Runner) -> Entry:
    """For a group to start. It is no attribute, since a Runner's public names belong to its Runnable's methods."""
    return runner._entry


class RunnerMethod:
    """A stream starts when it is first read. Closing it, or cancelling an async call, cancels the work."""

    def __init__(self, entry: Entry, name: str) -> None:
        self._entry = entry
        self._name = name
        self._method = entry.spec.methods[name]
        self._full_name = f"{entry.name}.{name}"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self._lease(streaming=False) as lease, self._call(lease.wait(), args, kwargs) as call:
            result = call.read()
            call.read()  # the end, by which the call's slot is free
            return result

    async def async_run(self, *args: Any, **kwargs: Any) -> Any:
        with self._lease(streaming=False) as lease, self._call(await lease.async_wait(), args, kwargs) as call:
            result = await call.async_read()
            await call.async_read()
            return result

    def stream(self, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        with self._lease(streaming=True) as lease, self._call(lease.wait(), args, kwargs) as call:
            while (item := call.read()) is not END:
                yield item

    async def async_stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        with self._lease(streaming=True) as lease, self._call(await lease.async_wait(), args, kwargs) as call:
            while (item := await call.async_read()) is not END:
                yield item

    @contextmanager
    def _lease(self, streaming: bool) -> Iterator[Lease]:
        """Spans a call, with any wait for its model to be loaded."""
        if streaming != self._method.streams:
            verbs = "stream or async_stream" if self._method.streams else "run or async_run"
            raise TypeError(f"call {self._full_name} with {verbs}")
        try:
            with stage(self._full_name), self._entry.lease() as lease:
                yield lease
        except Exception as error:
            Meter(self._entry.name, self._name).error(error)
            raise

    @contextmanager
    def _call(self, pool: ReplicaPool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
        """Submit a call to a replica, and cancel whatever is left of it when its caller is done."""
        call = Call(self._method, args, kwargs, CallTrace.if_traced(self._full_name))
        replica = None
        failure = None
        try:
            replica = pool.pick()
            replica.submit(self._name, call)
            yield call
        except Exception as error:
            failure = error
            raise
        finally:
            call.cancel()
            if replica:
                replica.forget(call)
            if call.trace:
                call.trace.end(failure)
            del failure  # whose traceback holds this frame
