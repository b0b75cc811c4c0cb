"""The recorder of CUDA graphs, on a pretend device that has torch's pool of streams and its cuBLAS workspaces."""

import gc
import itertools
import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch

from bentobelt import machine
from bentobelt.kernels.cuda import graphs
from bentobelt.runtime.registry.loading import collect_garbage


class Stream:
    def __init__(self):
        self.workspace = 0  # how many have been freed

    def wait_stream(self, other):
        pass


class Graph:
    stream = None

    def replay(self):
        assert self.stream.workspace == self.workspace, "its workspace has been freed"

    def __del__(self):
        if self.stream:
            self.stream.workspace += 1


@pytest.fixture
def capturing(monkeypatch):
    """An event that is set during a capture."""
    event = threading.Event()

    @contextmanager
    def capture(graph, pool, stream, mode):
        graph.stream, graph.workspace = stream, stream.workspace
        event.set()
        yield
        event.clear()

    pool = itertools.cycle([Stream() for _ in range(32)])
    pretended = {"Stream": pool.__next__, "CUDAGraph": Graph, "graph": capture, "stream": nullcontext}
    for name, value in (pretended | dict.fromkeys(("graph_pool_handle", "current_stream"), object)).items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(graphs, "_streams_in_use", set())
    yield event
    gc.collect()


def test_models_that_come_and_go_leave_a_resident_ones_graphs_whole(capturing):
    resident = graphs.Recorder()(lambda: 7)
    for _ in range(70):
        assert graphs.Recorder()(lambda: 1)() == 1
        assert resident() == 7


def test_a_graph_that_is_dropped_leaves_its_recorders_others_whole(capturing):
    recorder = graphs.Recorder()
    kept = recorder(lambda: 7)
    recorder(lambda: 1)
    assert kept() == 7


def test_with_every_stream_in_use_there_is_no_further_recorder(capturing):
    recorders = [graphs.Recorder() for _ in range(32)]
    with pytest.raises(RuntimeError, match="all 32"):
        graphs.Recorder()
    recorders.pop()
    assert graphs.Recorder()(lambda: 1)() == 1


def test_nothing_is_collected_during_a_capture(capturing):
    collections = []

    def make_garbage():
        before = sum(each["collections"] for each in gc.get_stats())
        held = [[] for _ in range(5 * gc.get_threshold()[0])]
        collections.append(sum(each["collections"] for each in gc.get_stats()) - before)
        return held

    graphs.Recorder()(make_garbage)
    in_warm_up, in_capture = collections
    assert (in_warm_up > 0, in_capture, gc.isenabled()) == (True, 0, True)


def test_another_threads_unload_waits_for_a_capture(capturing, monkeypatch):
    class Lock:
        """It tells when someone has to wait."""

        def __enter__(self):
            if not real.acquire(blocking=False):
                arrived.set()
                real.acquire()

        def __exit__(self, *_):
            real.release()

    real = threading.RLock()
    arrived = threading.Event()
    emptied_in_capture = []
    monkeypatch.setattr(machine, "gpu_lock", Lock())
    monkeypatch.setattr(
        torch.cuda, "empty_cache", lambda: (emptied_in_capture.append(capturing.is_set()), arrived.set())
    )
    unloading = threading.Thread(target=collect_garbage)

    def captured():
        if capturing.is_set():
            unloading.start()
            assert arrived.wait(60)

    graphs.Recorder()(captured)
    unloading.join()
    assert emptied_in_capture == [False]
