"""Runnables for the tests of the runtime."""

import asyncio
import itertools
import threading
import weakref

from bentobelt import Batching, Runnable, method


class Model(Runnable):
    def __init__(self, log=None):
        self.log = [] if log is None else log

    @method
    def hold(self, entered, release):
        entered.set()
        release.wait()
        return threading.get_ident()

    @method
    def note(self, value):
        self.log.append(value)
        return threading.get_ident()

    @method
    async def nap(self, entered):
        try:
            entered.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            self.log.append("woken")

    @method(concurrency=3)
    def count(self, name, stop=None):
        try:
            for index in itertools.islice(itertools.count(), stop):
                self.log.append(name)
                yield index
        finally:
            self.log.append(("closed", threading.get_ident()))

    @method(concurrency=3)
    async def async_count(self, name, stop=None):
        for index in self.count(name, stop):
            yield index

    @method(batch=Batching(max_size=8))
    def scale(self, rows, factor=2):
        self.log.append(list(rows))
        return [factor / row for row in rows]

    @method
    def fail(self, error):
        yield 1
        raise error

    @method
    def die(self, error):
        raise error


class Raiser(Runnable):
    @method
    def plain(self, error):
        raise error

    @method(batch=Batching())
    def batched(self, errors):
        raise errors[0]

    @method
    def streamed(self, error):
        yield 1
        raise error

    @method
    async def in_a_task(self, error):
        async def work():
            raise error

        await asyncio.create_task(work())

    @method(self_scheduled=True)
    async def scheduled(self, error):
        raise error

    @method
    def instance(self):
        self.cycle = self
        return weakref.ref(self)

    @method
    def endless(self):
        while True:
            yield 1


class Shared(Runnable):
    @method
    def endless(self):
        while True:
            yield 1

    @method(batch=Batching(max_size=64))
    def sizes(self, rows):
        return [len(rows)] * len(rows)

    @method(batch=Batching(max_size=64))
    def hold(self, rows, release):
        release.wait()
        return rows


def occupy(runner, callers):
    """Keep a replica's thread until the event that this returns is set."""
    entered, release = threading.Event(), threading.Event()
    call = callers.submit(runner.hold.run, entered, release)
    entered.wait()
    return release, call
