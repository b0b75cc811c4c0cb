import threading

import pytest
import torch

from bentobelt import Runnable, Runner, Settings, Unavailable, method
from bentobelt.runtime.runner import served_model_of
from tests.runtime.runnables import Model, occupy
from tests.waiting import eventually


def test_a_thread_safe_model_runs_in_real_threads_that_divide_the_cores(callers):
    class Safe(Runnable):
        thread_safe = True

        @method(concurrency=2)
        def meet(self, barrier):
            barrier.wait(60)
            return threading.get_ident(), torch.get_num_threads()

    with Runner(Safe, settings=Settings(threads=8, concurrency={"Safe.meet": 4})) as runner:
        threads, counts = zip(*callers.map(runner.meet.run, [threading.Barrier(4)] * 4), strict=True)
    assert (len(set(threads)), counts) == (4, (2, 2, 2, 2))


def test_a_stuck_replica_fails_its_callers_and_the_other_takes_the_traffic(callers):
    with Runner(Model, replicas=2, balance="round_robin") as runner:
        group = runner._group
        group._closed.set()  # this test is the watchdog
        release, held = occupy(runner, callers)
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
    served_model_of(runner).replicas[0]._thread.stop()
    with pytest.raises(Unavailable):
        list(stream)
    eventually(lambda: not runner._group.ready)
    with pytest.raises(Unavailable, match="died"):
        runner.note.run(0)
