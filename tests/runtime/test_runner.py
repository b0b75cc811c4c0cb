import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import bentoml.legacy
import numpy as np
import pytest
import torch

import bentobelt
from bentobelt import Batching, Overloaded, Runnable, Runner, Settings, Unavailable, method
from bentobelt.runtime.call import BUFFERED_ITEMS
from bentobelt.runtime.group import RunnerGroup
from tests.waiting import eventually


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


@pytest.fixture
def log():
    return []


@pytest.fixture
def runner(log):
    with Runner(Model, init={"log": log}, settings=Settings(max_waiting=8)) as started:
        yield started


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads


def occupy(runner, pool):
    """Keep a replica's thread until the event that this returns is set."""
    entered, release = threading.Event(), threading.Event()
    call = pool.submit(runner.hold.run, entered, release)
    entered.wait()
    return release, call


@pytest.mark.parametrize("name", ["count", "async_count"])
def test_streams_take_turns_up_to_their_concurrency(runner, log, pool, name):
    release, _ = occupy(runner, pool)
    streams = []
    for letter in "abcd":
        streams.append(pool.submit(list, getattr(runner, name).stream(letter, 3)))
        eventually(
            lambda: (
                sum(row["running"] + row["waiting"].get("slots", 0) for row in runner._group.status())
                == len(streams) + 1
            )
        )
    release.set()
    assert [stream.result() for stream in streams] == [[0, 1, 2]] * 4
    assert "".join(each for each in log if isinstance(each, str)) == "abcabcabcddd"


@pytest.mark.parametrize("name", ["count", "async_count"])
def test_a_slow_reader_holds_up_only_its_own_stream_and_closing_runs_finally(runner, log, name):
    slow = getattr(runner, name).stream("slow")
    next(slow)
    assert len(list(runner.count.stream("fast", 200))) == 200
    assert log.count("slow") <= BUFFERED_ITEMS + 2
    slow.close()
    eventually(lambda: log.count(("closed", runner.note.run(None))) == 2)


def test_a_slot_is_free_when_the_work_ends_and_a_cancelled_call_never_runs(log):
    class Threaded(Model):
        thread_safe = True

    async def scenario(runner):
        entered, release, second, done = (threading.Event() for _ in range(4))
        first = asyncio.create_task(runner.hold.async_run(entered, release))
        await asyncio.to_thread(entered.wait)
        first.cancel()
        queued = asyncio.create_task(runner.hold.async_run(second, release))
        await asyncio.wait([first])
        assert runner._group.status()[0] | {"running": 1, "waiting": {"slots": 1}} == runner._group.status()[0]
        queued.cancel()
        await asyncio.wait([queued])
        release.set()
        await runner.hold.async_run(done, release)
        assert not second.is_set()

    with Runner(Threaded) as runner:
        asyncio.run(scenario(runner))


def test_cancelling_an_async_method_interrupts_it(runner, log):
    async def scenario():
        entered = threading.Event()
        task = asyncio.create_task(runner.nap.async_run(entered))
        await asyncio.to_thread(entered.wait)
        await runner.note.async_run("others run meanwhile")
        task.cancel()

    asyncio.run(scenario())
    eventually(lambda: log == ["others run meanwhile", "woken"])


@pytest.mark.parametrize(("name", "argument", "room"), [("note", 1, 9), ("scale", [1], 8)])
def test_a_full_queue_refuses_at_once_even_while_the_thread_is_busy(runner, pool, name, argument, room):
    release, _ = occupy(runner, pool)
    results = [pool.submit(getattr(runner, name).run, argument) for _ in range(room + 1)]
    eventually(lambda: any(each.done() for each in results))
    release.set()
    assert [type(each.exception()) for each in results].count(Overloaded) == 1


def test_waiting_calls_are_batched_by_their_options_and_a_bad_row_fails_alone(runner, log, pool):
    release, _ = occupy(runner, pool)
    arguments = [([1],), ([2], 2), ([0],), ([4], 8)]
    results = []
    for each in arguments:
        results.append(pool.submit(runner.scale.run, *each))
        eventually(lambda: sum(row["waiting"].get("batch", 0) for row in runner._group.status()) == len(results))
    release.set()
    assert [type(each.exception() or 0) is ZeroDivisionError or each.result() for each in results] == [
        [2],
        [1],
        True,
        [2],
    ]
    assert log[0] == [1, 2, 0]


def test_an_error_reaches_its_caller_after_the_items_before_it(runner):
    stream = runner.fail.stream(KeyError("lost"))
    assert next(stream) == 1
    with pytest.raises(KeyError, match="lost"):
        next(stream)
    with pytest.raises(TypeError, match="stream or async_stream"):
        runner.fail.run(None)
    with pytest.raises(bentobelt.InvalidRequest, match="rows must be a list"):
        runner.scale.run("text")


def test_a_thread_safe_model_runs_in_real_threads_that_divide_the_cores(pool):
    class Safe(Runnable):
        thread_safe = True

        @method(concurrency=2)
        def meet(self, barrier):
            barrier.wait(60)
            return threading.get_ident(), torch.get_num_threads()

    with Runner(Safe, settings=Settings(threads=8, concurrency={"Safe.meet": 4})) as runner:
        threads, counts = zip(*pool.map(runner.meet.run, [threading.Barrier(4)] * 4), strict=True)
    assert (len(set(threads)), counts) == (4, (2, 2, 2, 2))


def test_replicas_are_picked_in_turn_or_by_load(pool):
    with Runner(Model, replicas=3, balance="round_robin") as runner:
        threads = [runner.note.run(0) for _ in range(6)]
        assert (len(set(threads)), threads[:3]) == (3, threads[3:])
    with Runner(Model, replicas=2) as runner:
        release, held = occupy(runner, pool)
        threads = {runner.note.run(0) for _ in range(4)}
        release.set()
        assert len(threads | {held.result()}) == len(threads) + 1 == 2


def test_runnables_on_one_device_share_its_thread():
    group = RunnerGroup([Runner(Model, name=name) for name in "ab"], Settings())
    group.start()
    assert len({runner.note.run(0) for runner in group.runners}) == 1
    group.close()


def test_a_stuck_replica_fails_its_callers_and_the_other_takes_the_traffic(pool):
    with Runner(Model, replicas=2, balance="round_robin") as runner:
        group = runner._group
        group._closed.set()  # this test is the watchdog
        release, held = occupy(runner, pool)
        group.examine(0)
        runner.note.run(0)
        group.examine(301)
        assert "stuck" in str(held.exception())
        assert (group.ready, group.whole, len({runner.note.run(0) for _ in range(4)})) == (True, False, 1)
        release.set()
        eventually(lambda: group.examine(302) or group.whole)


def test_a_dead_thread_fails_its_callers(runner):
    stream = runner.count.stream("a")
    next(stream)
    runner._replicas[0]._thread.stop()
    with pytest.raises(Unavailable):
        list(stream)
    eventually(lambda: not runner._group.ready)
    with pytest.raises(Unavailable, match="died"):
        runner.note.run(0)


def test_a_step_that_raises_fails_its_callers():
    class Stepping(Runnable):
        called = False

        @method(self_scheduled=True)
        async def wait(self):
            self.called = True
            await asyncio.Event().wait()

        def step(self):
            assert not self.called
            return super().step()

    with Runner(Stepping) as runner, pytest.raises(Unavailable, match="step has failed"):
        runner.wait.run()


def test_a_call_that_comes_or_goes_during_a_step_has_acted_before_the_next():
    seen, stepping, stepped = [], threading.Semaphore(0), threading.Semaphore(0)

    class Stepping(Runnable):
        calls = 0

        @method(self_scheduled=True)
        async def wait(self):
            self.calls += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.calls -= 1

        def step(self):
            seen.append(self.calls)
            if len(seen) > 2:
                return super().step()
            stepping.release()
            stepped.acquire()
            return 0

    async def scenario(runner):
        stepping.acquire()
        call = asyncio.create_task(runner.wait.async_run())
        await asyncio.sleep(0)
        stepped.release()
        stepping.acquire()
        call.cancel()
        await asyncio.wait([call])
        stepped.release()

    with Runner(Stepping) as runner:
        asyncio.run(scenario(runner))
        eventually(lambda: seen[:3] == [0, 1, 0])


def test_closing_the_runner_ends_its_streams_and_threads(log):
    before = set(threading.enumerate())
    with Runner(Model, init={"log": log}) as runner:
        stream = runner.count.stream("a")
        next(stream)
    assert log[-1][0] == "closed"
    with pytest.raises(Unavailable):
        list(stream)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_legacy_methods_work_after_changing_only_the_base_class():
    class Old(Runnable):
        SUPPORTED_RESOURCES = ("cpu",)
        SUPPORTS_CPU_MULTI_THREADING = True

        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=0)
        def add(self, left, right):
            return left + right, left - right

        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=(1, 0))
        async def total(self, columns):
            return columns.sum(0)

    class Older(Old):
        @bentoml.legacy.Runnable.method
        def spell(self, word):
            yield from word

    async def together(call, arguments):
        return await asyncio.gather(*(call(*each) for each in arguments))

    with Runner(Older) as runner:
        sums = asyncio.run(
            together(runner.add.async_run, [(np.array([3, 4]), np.array([1, 1])), (np.array([9]), np.array([2]))])
        )
        assert [[part.tolist() for part in pair] for pair in sums] == [[[4, 5], [2, 3]], [[11], [7]]]
        totals = asyncio.run(together(runner.total.async_run, [(np.ones((3, 2)),), (np.ones((3, 1)),)]))
        assert [each.tolist() for each in totals] == [[3, 3], [3]]
        assert list(runner.spell.stream("hi")) == ["h", "i"]
    assert [set(each.bentoml_runnable_methods__ or ()) for each in (Runnable, Old, Older)] == [
        set(),
        {"add", "total"},
        {"add", "total", "spell"},
    ]


def test_callback_code_streams_on_the_same_thread_and_can_be_cancelled(log):
    def work(emit):
        try:
            for index in range(100):
                emit((index, threading.get_ident()))
        except Exception:
            log.append("swallowed")
        finally:
            log.append(index)

    first, second = bentobelt.stream_callbacks(work), bentobelt.stream_callbacks(work)
    assert [next(first), next(second), next(first)] == [(index, threading.get_ident()) for index in (0, 0, 1)]
    first.close()
    assert (len(list(second)), log) == (99, [1, 99])
    with pytest.raises(ZeroDivisionError):
        list(bentobelt.stream_callbacks(lambda emit: 1 / 0))


def test_fan_out_keeps_order_and_its_limit():
    running = [0]

    async def double(number):
        running.append(running[-1] + 1)
        for _ in range(10 - number):
            await asyncio.sleep(0)
        running.append(running[-1] - 1)
        return 18 // number

    assert asyncio.run(bentobelt.fan_out(double, [1, 2, 3, 6, 9], limit=3)) == [18, 9, 6, 3, 2]
    assert max(running) == 3
    with pytest.raises(ZeroDivisionError):
        asyncio.run(bentobelt.fan_out(double, [1, 0]))


def test_a_service_listens_on_loopback_except_in_its_image(monkeypatch):
    assert bentobelt.service(Model).config["http"]["host"] == "127.0.0.1"
    monkeypatch.setenv("BENTOML_CONTAINERIZED", "true")
    assert bentobelt.service(Model).config["http"]["host"] == "0.0.0.0"


def test_impossible_declarations_are_refused():
    with pytest.raises(ValueError, match="concurrency"):
        method(concurrency=0)(lambda self: None)
    with pytest.raises(TypeError, match="cannot stream"):
        method(batch=Batching())(lambda self, rows: (yield))

    def single(self, text: str): ...

    with pytest.raises(TypeError, match=r"text must be list\[str\]"):
        method(batch=Batching())(single)
    with pytest.raises(SystemExit, match="Unmarked has nothing to serve"):
        bentobelt.service(type("Unmarked", (bentobelt.Runnable,), {"run": lambda self: None}))
    with pytest.raises(SystemExit, match="did you mean count"):
        bentobelt.service(Model, settings=Settings(concurrency={"cuont": 2}))
