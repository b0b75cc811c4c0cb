"""The four ways to call a method of a Runner."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from bentobelt.runtime.calls.call import END, Call
from bentobelt.runtime.calls.charge import Charge, counts_tokens
from bentobelt.runtime.calls.loops import WorkLoop
from bentobelt.runtime.calls.pipelines import stage
from bentobelt.runtime.registry.served_model import Lease, ServedModel
from bentobelt.runtime.replicas.blocking import check_not_circular, note_caller, waiting_for
from bentobelt.runtime.replicas.pool import ReplicaPool
from bentobelt.runtime.telemetry.meters import Meter
from bentobelt.runtime.telemetry.tracing import CallTrace

Args = tuple[Any, ...]
Options = dict[str, Any]


class RunnerMethod:
    """A stream starts when it is first read. Closing it, or cancelling an async call, cancels the work."""

    def __init__(self, served: ServedModel, name: str) -> None:
        self._served = served
        self._name = name
        self._method = served.spec.methods[name]
        self._full_name = f"{served.name}.{name}"
        self._counts_tokens = counts_tokens(name, self._method, is_adopted=served.spec.adopted is not None)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self._lease(streaming=False) as lease, self._begin(lease, args, kwargs) as running:
            with waiting_for(self._full_name, running.threads):
                result = running.call.read()
                running.call.read()  # the end, by which the call's slot is free
            return running.counted(result)

    async def async_run(self, *args: Any, **kwargs: Any) -> Any:
        with self._lease(streaming=False) as lease, await self._async_begin(lease, args, kwargs) as running:
            result = await running.call.async_read()
            await running.call.async_read()
            return running.counted(result)

    def stream(self, *args: Any, **kwargs: Any) -> Generator[Any, None, None]:
        with self._lease(streaming=True) as lease, self._begin(lease, args, kwargs) as running:
            while True:
                with waiting_for(self._full_name, running.threads):
                    item = running.call.read()
                if item is END:
                    return
                yield running.counted(item)

    async def async_stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        with self._lease(streaming=True) as lease, await self._async_begin(lease, args, kwargs) as running:
            while (item := await running.call.async_read()) is not END:
                yield running.counted(item)

    @cached_property
    def _meter(self) -> Meter:
        return Meter(self._served.name, self._name)

    @contextmanager
    def _lease(self, streaming: bool) -> Iterator[Lease]:
        """Spans a call, with any wait for its model to be loaded."""
        if streaming != self._method.streams:
            verbs = "stream or async_stream" if self._method.streams else "run or async_run"
            raise TypeError(f"call {self._full_name} with {verbs}")
        try:
            with stage(self._full_name), self._served.lease() as lease:
                yield lease
        except Exception as error:
            self._meter.error(error)
            raise

    def _begin(self, lease: Lease, args: Args, kwargs: Options) -> AbstractContextManager["_Running"]:
        with waiting_for(self._full_name) if lease.pending else nullcontext():
            pool = lease.wait()
        charge = self._new_charge()
        if charge and charge.counts_first:
            charge.admit(charge.count(pool.instance, args, kwargs))
        return self._call(pool, args, kwargs, charge, blocks=True)

    async def _async_begin(self, lease: Lease, args: Args, kwargs: Options) -> AbstractContextManager["_Running"]:
        pool = await lease.async_wait()
        charge = self._new_charge()
        if charge and charge.counts_first:
            charge.admit(await asyncio.to_thread(charge.count, pool.instance, args, kwargs))
        return self._call(pool, args, kwargs, charge, blocks=False)

    def _new_charge(self) -> Charge | None:
        return Charge(self._served.name, self._name, self._method, self._meter) if self._counts_tokens else None

    @contextmanager
    def _call(
        self, pool: ReplicaPool, args: Args, kwargs: Options, charge: Charge | None, blocks: bool
    ) -> Iterator["_Running"]:
        """Submit a call to a replica, and cancel whatever is left of it when its caller is done."""
        call = Call(self._method, args, kwargs, CallTrace.if_traced(self._full_name))
        replica = None
        failure = None
        try:
            replica = pool.pick()
            threads = replica.threads_of(self._name)
            check_not_circular(self._full_name, threads)
            if blocks:
                note_caller(call)
            replica.submit(self._name, call)
            yield _Running(call, threads, charge)
        except Exception as error:
            failure = error
            raise
        finally:
            call.cancel()
            if replica:
                replica.forget(call)
            if charge:
                charge.end(failure, call.trace)
            if call.trace:
                call.trace.end(failure)
            del failure  # whose traceback holds this frame


class _Running(NamedTuple):
    call: Call
    threads: Set[WorkLoop]  # that could run it
    charge: Charge | None

    def counted(self, item: Any) -> Any:
        if self.charge and self.call.method.streams:
            self.charge.add_item()
        elif self.charge:
            self.charge.take_result(item)
        return item
