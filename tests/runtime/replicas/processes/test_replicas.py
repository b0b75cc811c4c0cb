"""A Runnable whose replicas are worker processes. Files in a folder are the events between them and a test."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bentoml
import numpy as np
import psutil
import pytest

import bentobelt
from bentobelt.runtime.calls.call import BUFFERED_ITEMS
from bentobelt.runtime.runner import served_model_of
from tests.waiting import eventually, is_gone

pytestmark = pytest.mark.slow


class Apart(bentobelt.Runnable):
    process_replicas = True

    def __init__(self, folder):
        self.folder = Path(folder)
        if (self.folder / "broken").exists():
            raise bentobelt.StartupError("it is broken")

    @bentoml.on_shutdown
    def leave(self):
        (self.folder / f"closed {os.getpid()}").touch()

    @bentobelt.method
    def hold(self, name):
        (self.folder / f"{name} in {os.getpid()}").touch()
        eventually((self.folder / name).exists)
        return os.getpid()

    @bentobelt.method
    def call(self, function):
        return function()

    @bentobelt.method
    def count(self):
        state = [0]
        try:
            while True:
                yield state
                state[0] += 1
        finally:
            (self.folder / f"stopped at {state[0]}").touch()

    @bentobelt.method(batch=bentobelt.Batching(max_size=4, flush_after_ms=60_000))
    def double(self, rows, die=False):
        if die:
            os._exit(1)
        return [ValueError("negative") if row < 0 else (2 * row, len(rows)) for row in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("events")


@pytest.fixture(scope="module")
def started(folder):
    with bentobelt.Runner(
        Apart, init={"folder": folder}, replicas=2, settings=bentobelt.Settings(max_waiting=2)
    ) as one:
        yield one
        last = [worker.process.pid for worker in workers(one)]
    assert all(is_gone(pid) and (folder / f"closed {pid}").exists() for pid in last)


@pytest.fixture
def apart(started):
    yield started
    eventually(lambda: all(worker.is_up for worker in workers(started)))


def workers(runner):
    return served_model_of(runner).replicas[0].pool.workers


def holder(folder, name):
    return int(eventually(lambda: next(folder.glob(f"{name} in *"), None)).name.split()[-1])


def waiting(runner):
    return sum(sum(row["waiting"].values()) for row in runner._group.status())


def test_calls_wait_in_one_bounded_queue_and_go_to_whichever_worker_is_free(apart, folder, callers):
    (folder / "free").touch()
    long, short = (callers.submit(apart.hold.run, name) for name in ("long", "short"))
    pids = {holder(folder, "long"), holder(folder, "short")}
    assert len(pids - {os.getpid()}) == 2
    queued = [callers.submit(apart.hold.run, "free") for _ in range(4)]
    eventually(lambda: waiting(apart) == 4)
    with pytest.raises(bentobelt.Overloaded):
        apart.hold.run("free")
    (folder / "short").touch()
    assert {each.result() for each in queued} == {short.result()}
    (folder / "long").touch()
    assert {long.result(), short.result()} == pids
    (model,) = apart._group.listing()["models"]
    assert model["memory_bytes"] > psutil.Process(long.result()).memory_info().rss


def test_one_batcher_serves_all_workers(apart, callers):
    calls = [callers.submit(apart.double.run, [row]) for row in (1, 2, -3, 4)]
    assert [(each.exception() and str(each.exception())) or each.result() for each in calls] == [
        [(2, 4)],
        [(4, 4)],
        "negative",
        [(8, 4)],
    ]


def test_values_and_errors_cross_and_what_cannot_fails_only_its_call(apart):
    big = np.arange(3_000_000)
    assert np.array_equal(apart.call.run(lambda: big + 1), big + 1)
    with pytest.raises(ZeroDivisionError) as raised:
        apart.call.run(lambda: 1 / 0)
    assert "In the worker process" in raised.value.__notes__[0]
    with pytest.raises(bentobelt.InvalidRequest, match="cannot be sent to a worker"):
        apart.call.run(threading.Lock())
    with pytest.raises(bentobelt.BentobeltError, match="cannot be sent from its worker"):
        apart.call.run(lambda: threading.Lock())
    with pytest.raises(RuntimeError, match="SystemExit"):
        apart.call.run(sys.exit)
    assert all(worker.is_up for worker in workers(apart))


def test_a_stream_keeps_pace_with_its_reader_and_is_closed_when_that_leaves(apart, folder):
    stream = apart.count.stream()
    assert [next(stream) for _ in range(200)] == [[number] for number in range(200)]
    stream.close()
    stopped = eventually(lambda: next(folder.glob("stopped at *"), None))
    assert int(stopped.name.split()[-1]) <= 200 + BUFFERED_ITEMS


def test_a_worker_that_dies_fails_only_its_own_call_and_takes_its_children_along(apart, folder, callers):
    sleepers = [
        apart.call.run(lambda: (os.getpid(), subprocess.Popen(["sleep", "99"], close_fds=False).pid)) for _ in "ab"
    ]
    lost, kept = (callers.submit(apart.hold.run, name) for name in ("lost", "kept"))
    victim = holder(folder, "lost")
    holder(folder, "kept")
    queued = callers.submit(apart.hold.run, "kept")
    eventually(lambda: waiting(apart))
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(bentobelt.Unavailable, match="status -9"):
        lost.result()
    (folder / "kept").touch()
    assert victim not in (kept.result(), queued.result())
    eventually(lambda: is_gone(dict(sleepers)[victim]))


def test_a_batch_that_kills_its_worker_is_not_run_again(apart, callers):
    before = set(workers(apart))
    calls = [callers.submit(apart.double.run, [row], die=True) for row in range(4)]
    assert all(isinstance(each.exception(), bentobelt.Unavailable) for each in calls)
    assert sum(worker.is_up for worker in before) == 1


def test_a_worker_that_does_not_answer_is_killed(apart):
    worker = workers(apart)[0]
    worker.process.send_signal(signal.SIGSTOP)
    eventually(lambda: worker.examine(float("inf") if worker._pinged_at else 1, 300) or worker.ended.done())
    assert "stuck for over 300 s" in worker.ended.result()


def test_calls_are_refused_while_no_worker_can_start_and_served_once_one_can(tmp_path):
    (tmp_path / "broken").touch()
    runner = bentobelt.Runner(Apart, init={"folder": tmp_path})
    with pytest.raises(bentobelt.StartupError, match="it is broken"), runner:
        pass
    (tmp_path / "broken").unlink()
    with runner, ThreadPoolExecutor(1) as pool:
        (tmp_path / "broken").touch()
        with pytest.raises(bentobelt.Unavailable, match="status 3"):
            runner.call.run(lambda: os._exit(3))
        assert not runner._group.ready
        assert "no worker can be started" in str(pool.submit(runner.call.run, int).exception())
        assert not runner._group.whole
        (tmp_path / "broken").unlink()
        eventually(lambda: runner._group.ready)
        assert runner.call.run(int) == 0


SCRIPT = """
import os, re, bentobelt

class Slow(bentobelt.Runnable):
    process_replicas = True

    @bentobelt.method
    def match(self):
        print(os.getpid(), flush=True)
        re.fullmatch("(a+)+", "a" * 99 + "b")  # which holds the GIL

with bentobelt.Runner(Slow) as slow:
    slow.match.run()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker must read its socket to see the end")
def test_a_worker_that_holds_the_gil_dies_with_a_script_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE) as script:
        pid = int(script.stdout.readline())
        script.kill()
    eventually(lambda: is_gone(pid))


def test_what_needs_the_servers_process_is_refused_by_name():
    class WithContext(Apart):
        @bentobelt.method
        def sign(self, ctx: bentoml.Context): ...

    class Engine(bentobelt.LanguageModel):
        process_replicas = True

    for runnable, name in ((WithContext, "bentoml.Context"), (Engine, "LanguageModel")):
        with pytest.raises(TypeError, match=f"process_replicas cannot go with .*{name}"):
            bentobelt.Runner(runnable)
