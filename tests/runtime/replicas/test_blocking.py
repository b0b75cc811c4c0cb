"""A Runnable that calls another on its own device, with `run` or `stream`."""

import contextlib
import threading

import pytest

from bentobelt import Batching, BentobeltError, Runnable, Runner, Settings, method
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.runner import served_model_of
from tests.waiting import eventually

pytestmark = pytest.mark.timeout(60)


class Relay(Runnable):
    def __init__(self, first=None):
        self.first = first() if first else None

    @method(concurrency=2)
    def plain(self, work):
        return work()

    @method(batch=Batching())
    def batched(self, works):
        return [work() for work in works]

    @method
    def streamed(self, work):
        yield work()
        yield work()

    @method
    async def coroutine(self, work):
        return work()

    @method
    async def awaiting(self, work):
        return await work()

    @method
    def built(self):
        return self.first


WAYS = {
    "plain": lambda runner, work: runner.plain.run(work),
    "batched": lambda runner, work: runner.batched.run([work])[0],
    "streamed": lambda runner, work: list(runner.streamed.stream(work))[1],
    "coroutine": lambda runner, work: runner.coroutine.run(work),
}


@contextlib.contextmanager
def started(*runners, **settings):
    group = RunnerGroup([served_model_of(runner) for runner in runners], Settings(**settings))
    group.start()
    with contextlib.closing(group):
        yield runners


def relays(names, **settings):
    return started(*(Runner(Relay, name=name) for name in names), **settings)


@pytest.mark.parametrize("settings", [{}, {"on_demand": True}, {"replicas": 2}])
def test_every_kind_of_method_can_call_every_kind_down_a_chain(settings, callers):
    with relays("abc", **settings) as (a, b, c):
        calls = [
            callers.submit(outer, a, lambda inner=inner: inner(b, lambda: c.plain.run(lambda: 7)))
            for outer in WAYS.values()
            for inner in WAYS.values()
        ]
        assert [call.result() for call in calls] == [7] * 16


def test_one_can_be_called_while_the_next_is_built():
    a = Runner(Relay, name="a")
    with started(a, Runner(Relay, name="b", init={"first": lambda: a.plain.run(lambda: 7)})) as (_, b):
        assert b.built.run() == 7


def test_no_other_call_enters_a_runnable_that_waits(callers):
    with relays("ab") as (a, b):
        order = []

        def inner():
            second = callers.submit(a.plain.run, lambda: order.append("second"))
            eventually(lambda: served_model_of(a).replicas[0].status()[0]["running"] == 2)
            return second

        def outer():
            second = b.plain.run(inner)
            order.append("first")
            return second

        a.plain.run(outer).result()
        assert order == ["first", "second"]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_call_that_would_wait_for_itself_is_refused_and_harms_nothing(way):
    with relays("ab") as (a, b):
        for circle in (
            lambda: way(a, int),
            lambda: way(b, lambda: way(a, int)),
            lambda: b.awaiting.run(lambda: a.plain.async_run(int)),
        ):
            with pytest.raises(BentobeltError, match=r"a\.\w+ would wait for ever"):
                way(a, circle)
        assert (way(a, int), way(b, int)) == (0, 0)


def test_of_two_that_wait_for_each_other_one_is_refused(callers):
    with relays("abc") as (a, b, c):
        inside = {a: threading.Event(), b: threading.Event()}

        def call(own, other):
            inside[own].set()
            while not inside[other].is_set():
                c.plain.run(int)  # which gives the other a turn
            return other.plain.run(lambda: 7)

        calls = [callers.submit(a.plain.run, lambda: call(a, b)), callers.submit(b.plain.run, lambda: call(b, a))]
        assert {type(each.exception() or each.result()) for each in calls} == {int, BentobeltError}
