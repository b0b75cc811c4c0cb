import asyncio
import threading

import pytest

import bentobelt
from bentobelt import Overloaded, Runnable, Runner, Unavailable, method
from bentobelt.runtime.calls.call import BUFFERED_ITEMS
from tests.runtime.runnables import Model, Raiser, occupy
from tests.waiting import eventually


def calls_in_lanes(runner):
    return sum(row["running"] + row["waiting"].get("slots", 0) for row in runner._group.status())


@pytest.mark.parametrize("name", ["count", "async_count"])
def test_streams_take_turns_up_to_their_concurrency(runner, log, callers, name):
    release, _ = occupy(runner, callers)
    streams = []
    for letter in "abcd":
        streams.append(callers.submit(list, getattr(runner, name).stream(letter, 3)))
        eventually(lambda: calls_in_lanes(runner) == len(streams) + 1)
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
        lane = runner._group.status()[0]
        assert (lane["running"], lane["waiting"]) == (1, {"slots": 1})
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
def test_a_full_queue_refuses_at_once_even_while_the_thread_is_busy(runner, callers, name, argument, room):
    release, _ = occupy(runner, callers)
    results = [callers.submit(getattr(runner, name).run, argument) for _ in range(room + 1)]
    eventually(lambda: any(each.done() for each in results))
    release.set()
    assert [type(each.exception()) for each in results].count(Overloaded) == 1


def test_an_error_reaches_its_caller_after_the_items_before_it(runner):
    stream = runner.fail.stream(KeyError("lost"))
    assert next(stream) == 1
    with pytest.raises(KeyError, match="lost"):
        next(stream)
    with pytest.raises(TypeError, match="stream or async_stream"):
        runner.fail.run(None)
    with pytest.raises(bentobelt.InvalidRequest, match="rows must be a list"):
        runner.scale.run("text")


@pytest.mark.parametrize("error", [SystemExit(2), KeyboardInterrupt(), BaseException("as a panic in Rust is")])
def test_whatever_a_method_raises_fails_its_own_call_and_the_replica_goes_on(error):
    with Runner(Raiser) as runner:
        calls = [runner.plain.run, runner.in_a_task.run, runner.scheduled.run]
        calls += [lambda error: runner.batched.run([error]), lambda error: list(runner.streamed.stream(error))]
        for call in calls:
            with pytest.raises(RuntimeError, match=type(error).__name__):
                call(error)
        assert runner.instance.run()
        assert runner._group.whole


def test_an_error_that_is_falsy_is_no_clean_end():
    class Problems(Exception):
        def __len__(self):
            return 0

    with Runner(Raiser) as runner, pytest.raises(Problems):
        list(runner.streamed.stream(Problems()))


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
