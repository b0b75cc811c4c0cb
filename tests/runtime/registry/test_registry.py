"""Models that come and go. Time passes only when a test says so."""

import contextlib
import contextvars
import sys
import threading
import weakref
from dataclasses import replace

import pytest

from bentobelt import Batching, Overloaded, Runnable, Runner, Settings, StartupError, Unavailable, method
from bentobelt.errors import UnknownModel
from bentobelt.runtime.calls import caller
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.runner import served_model_of
from bentobelt.runtime.telemetry.usage import Usage
from bentobelt.serving.http.metrics import Gauges
from tests.waiting import eventually

MB = 10**6


class Versioned(Runnable):
    def __init__(self, log, version, gate=None):
        if gate:
            gate.wait()
        if version == "broken":
            raise StartupError("it is broken")
        self.version = version
        self.cycle = self
        log.append(f"+{version}")
        weakref.finalize(self, log.append, f"-{version}")

    @method
    def which(self):
        return self.version

    @method(batch=Batching())
    def each(self, rows):
        return [self.version] * len(rows)

    @method(self_scheduled=True)
    async def scheduled(self):
        return self.version

    @method(concurrency=4)
    def endless(self):
        while True:
            yield self.version

    @method
    def hold(self, entered, release):
        entered.set()
        release.wait()


@pytest.fixture
def serve(log, monkeypatch):
    """From the megabytes of each model, to a started group and its runners. The device has 100."""
    monkeypatch.setattr("bentobelt.runtime.registry.registry.TICK_SECONDS", 0.01)

    def start(sizes, gate=None, **settings):
        runners = [
            Runner(Versioned, init={"log": log, "version": name, "gate": gate}, name=name, memory=size * MB)
            for name, size in sizes.items()
        ]
        settings = Settings(max_memory=100 * MB, **settings)
        group = RunnerGroup([served_model_of(runner) for runner in runners], settings, clock=lambda: group.now)
        group.now = 0
        closing.callback(group.close)
        group.start()
        return group, *runners

    with contextlib.ExitStack() as closing:
        yield start


def swap(group, runner, version, **init):
    served = served_model_of(runner)
    group.registry.install(served, replace(served.spec, init=served.spec.init | {"version": version, **init}))


def states(group):
    return [model["state"] for model in group.listing()["models"]]


def test_what_cannot_fit_is_refused_before_anything_is_built(serve, log):
    with pytest.raises(StartupError, match="'b': it needs 50 MB, and cpu has 100 MB for models, of which a takes 60"):
        serve({"a": 60, "b": 50})
    with pytest.raises(StartupError, match="'b': it needs 101 MB"):
        serve({"a": 1, "b": 101}, on_demand=True)
    assert log == []


def test_a_model_is_loaded_at_its_first_call_and_freed_when_it_has_been_idle(serve, log):
    group, a = serve({"a": 60}, on_demand=True, unload_after_s=10)
    assert (log, states(group), group.ready) == ([], ["unloaded"], True)
    stream = a.endless.stream()
    assert (next(stream), a.each.run([1]), a.scheduled.run()) == ("a", ["a"], "a")
    group.now = 100
    group.registry.load(served_model_of(a))  # which sweeps too
    assert log == ["+a"]
    stream.close()
    group.now = 110
    eventually(lambda: log == ["+a", "-a"])
    assert group.listing()["devices"][0]["free_bytes"] == 100 * MB
    assert a.which.run() == "a"


def test_while_one_loads_the_others_answer_and_its_own_callers_wait_in_a_bounded_queue(serve, callers):
    gate = threading.Event()
    gate.set()
    group, a, b = serve({"a": 1, "b": 1}, gate, on_demand=True, max_waiting=2)
    a.which.run()
    gate.clear()
    waiting = [callers.submit(b.which.run) for _ in range(2)]
    eventually(lambda: group.status()[-1]["waiting"] == {"load": 2})
    with pytest.raises(Overloaded, match="2 calls are waiting for b"):
        b.which.run()
    assert a.which.run() == "a"
    gate.set()
    assert [each.result() for each in waiting] == ["b", "b"]


def test_models_that_were_loaded_apart_still_take_turns_on_their_device(serve, callers):
    _, a, b = serve({"a": 1, "b": 1}, on_demand=True)
    b.which.run()
    entered, release = threading.Event(), threading.Event()
    callers.submit(a.hold.run, entered, release)
    entered.wait()
    behind = callers.submit(b.which.run)
    eventually(lambda: served_model_of(b).replicas[0]._thread._selector.device_lock._line)
    assert not behind.done()
    release.set()
    assert behind.result() == "b"


def test_two_that_do_not_fit_together_take_turns_and_a_busy_one_keeps_its_turn(serve, log, callers):
    group, a, b = serve({"a": 60, "b": 60}, on_demand=True)
    stream = a.endless.stream()
    next(stream)
    for_b = callers.submit(b.which.run)
    eventually(lambda: states(group) == ["loaded", "loading"])
    group.now = 4
    assert [a.which.run() for _ in range(50)] == ["a"] * 50
    group.now = 5
    eventually(lambda: states(group)[0] == "unloading")
    for_a = callers.submit(a.which.run)
    assert [next(stream) for _ in range(50)] == ["a"] * 50
    stream.close()
    assert (for_b.result(), log) == ("b", ["+a", "-a", "+b"])
    eventually(lambda: served_model_of(b).pool and not served_model_of(b).pool.leases)
    group.now = 6  # it has been idle for a second, and so need not have all of its turn
    assert (for_a.result(), log[3:]) == ("a", ["-b", "+a"])


def test_running_calls_end_on_the_old_version_and_new_ones_get_the_new(serve, log):
    group, a = serve({"a": 40})
    request = contextvars.copy_context()
    request.run(caller.usage.set, Usage())
    stream = a.endless.stream()
    request.run(next, stream)
    swap(group, a, "new")
    assert (next(stream), request.run(a.which.run), a.which.run(), log) == ("a", "a", "new", ["+a", "+new"])
    stream.close()
    eventually(lambda: log[-1] == "-a")
    assert request.run(a.which.run) == "new"


def test_versions_that_do_not_fit_together_change_places_while_callers_wait(serve, log, callers):
    group, a = serve({"a": 60})
    stream = a.endless.stream()
    next(stream)
    swapping = callers.submit(swap, group, a, "new")
    eventually(lambda: states(group) == ["unloading"])
    waiting = callers.submit(a.which.run)
    eventually(lambda: served_model_of(a).waiting)
    assert group.ready
    stream.close()
    swapping.result()
    assert (waiting.result(), log) == ("new", ["+a", "-a", "+new"])


@pytest.mark.parametrize(("size", "history"), [(40, ["+a"]), (60, ["+a", "-a", "+a"])])
def test_a_version_that_fails_to_load_leaves_the_old_one(serve, log, size, history):
    group, a = serve({"a": size})
    with pytest.raises(StartupError, match="it is broken"):
        swap(group, a, "broken")
    assert (log, a.which.run(), group.listing()["devices"][0]["free_bytes"]) == (history, "a", (100 - size) * MB)


def test_a_failed_load_is_told_to_its_callers_and_is_tried_again_later(serve):
    group, broken, well = serve({"broken": 1, "well": 1}, on_demand=True)
    with pytest.raises(Unavailable, match="broken could not be loaded: it is broken"):
        broken.which.run()
    assert (well.which.run(), states(group), group.ready) == ("well", ["failed", "loaded"], True)
    served_model_of(broken).spec.init["version"] = "mended"
    with pytest.raises(Unavailable):
        broken.which.run()
    group.now = 5
    assert broken.which.run() == "mended"


def test_a_removed_model_finishes_its_calls_and_takes_no_more(serve, log):
    group, a = serve({"a": 1})
    stream = a.endless.stream()
    next(stream)
    group.registry.remove(served_model_of(a))
    with pytest.raises(UnknownModel, match="removed"):
        a.which.run()
    assert (next(stream), states(group)) == ("a", [])
    stream.close()
    eventually(lambda: log == ["+a", "-a"])


def test_a_model_of_unknown_size_is_measured_and_others_then_make_room_for_it():
    class Large(Runnable):
        def __init__(self):
            self.weights = b"1" * 70 * MB

        @method
        def size(self):
            return len(self.weights)

    first, second = Runner(Large, name="first"), Runner(Large, name="second")
    now = [0]
    settings = Settings(on_demand=True, max_memory=100 * MB)
    group = RunnerGroup([served_model_of(first), served_model_of(second)], settings, clock=lambda: now[-1])
    group.start()
    with contextlib.closing(group):
        first.size.run()
        assert group.listing()["models"][0]["memory_bytes"] == pytest.approx(70 * MB, rel=0.2)
        now.append(9)
        second.size.run()
        eventually(lambda: states(group) == ["unloaded", "loaded"])


@pytest.mark.parametrize("size", [40, 60])
def test_no_call_fails_or_goes_back_a_version_while_versions_change(serve, callers, size):
    group, a = serve({"a": size})
    swap(group, a, 0)
    done = threading.Event()

    def call():
        seen = []
        while not done.is_set():
            seen += a.each.run([1])
        return seen

    calling = [callers.submit(call) for _ in range(3)]
    for version in range(1, 4):
        swap(group, a, version)
        group.registry.unload(served_model_of(a))
    done.set()
    assert all(seen and seen == sorted(seen) for seen in (each.result() for each in calling))
    assert a.which.run() == 3


@pytest.mark.parametrize(
    "failing",
    [
        "bentobelt.runtime.registry.registry.collect_garbage",
        "bentobelt.runtime.replicas.replica.Replica.wait_until_quiet",
        "bentobelt.runtime.replicas.replica.Replica._run_shutdown_hooks",
    ],
)
def test_a_failure_while_a_model_is_unloaded_is_logged_and_models_still_come_and_go(
    serve, monkeypatch, caplog, failing
):
    group, a = serve({"a": 60}, on_demand=True)
    a.which.run()
    with monkeypatch.context() as patched:
        patched.setattr(failing, lambda *_: sys.exit("no luck"))
        group.registry.unload(served_model_of(a))
    assert "no luck" in caplog.text
    assert group.listing()["devices"][0]["free_bytes"] == 100 * MB
    swap(group, a, "new")
    assert a.which.run() == "new"


@pytest.mark.parametrize("change", ["replace", "unload", "remove"])
def test_the_calls_of_a_version_that_drains_are_still_shown(serve, change):
    def running():
        gauges = {family.name: family for family in Gauges(group.status()).collect()}
        return [sample.value for sample in gauges["bentobelt_running"].samples if sample.labels["method"] == "endless"]

    group, a = serve({"a": 1})
    streams = [a.endless.stream() for _ in range(3)]
    next(streams[0])
    next(streams[1])
    if change == "replace":
        swap(group, a, "new")
        next(streams[2])
    else:
        getattr(group.registry, change)(served_model_of(a))
    assert running() == [3 if change == "replace" else 2]
