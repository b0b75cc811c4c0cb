import gc
import threading

import pytest

from bentobelt import Runner, Settings, Unavailable
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.runner import served_model_of
from tests.runtime.runnables import Model, Raiser, occupy
from tests.waiting import eventually


def test_runnables_on_one_device_take_turns(callers):
    first, second = runners = [Runner(Model, name=name) for name in "ab"]
    group = RunnerGroup([served_model_of(runner) for runner in runners], Settings())
    group.start()
    release, _ = occupy(first, callers)
    behind = callers.submit(second.note.run, 0)
    eventually(lambda: served_model_of(second).replicas[0]._thread._selector.device_lock._line)
    assert not behind.done()
    release.set()
    assert behind.result()
    group.close()


def test_closing_the_runner_ends_its_streams_and_threads(log):
    before = set(threading.enumerate())
    with Runner(Model, init={"log": log}) as runner:
        stream = runner.count.stream("a")
        next(stream)
    assert log[-1][0] == "closed"
    with pytest.raises(Unavailable):
        list(stream)
    eventually(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_closed_runner_frees_its_model_even_with_a_stream_left_open(frozen):
    with Runner(Raiser) as runner:
        model = runner.instance.run()
        stream = runner.endless.stream()
        next(stream)
        if frozen:
            gc.freeze()
    gc.unfreeze()
    assert model() is None
