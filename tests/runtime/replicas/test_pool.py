import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bentobelt
from bentobelt import Runner
from bentobelt.generation.options import TextOptions
from bentobelt.generation.validation import parse
from bentobelt.runtime.runner import served_model_of
from tests.runtime.runnables import Model, Shared, occupy
from tests.waiting import eventually


def test_replicas_are_picked_in_turn_or_by_load(callers):
    with Runner(Model, replicas=3, balance="round_robin") as runner:
        threads = [runner.note.run(0) for _ in range(6)]
        assert (len(set(threads)), threads[:3]) == (3, threads[3:])
    with Runner(Model, replicas=2) as runner:
        release, held = occupy(runner, callers)
        threads = {runner.note.run(0) for _ in range(4)}
        release.set()
        assert len(threads | {held.result()}) == len(threads) + 1 == 2


def test_least_loaded_counts_a_calls_rows():
    release = threading.Event()
    with Runner(Shared, replicas=2) as runner, ThreadPoolExecutor(4) as callers:
        for count, rows in enumerate((50, 1, 1, 1), 1):
            callers.submit(runner.hold.run, [0] * rows, release)
            eventually(lambda: sum(replica.load for replica in served_model_of(runner).replicas) == 49 + count)  # noqa: B023
        loads = sorted(replica.load for replica in served_model_of(runner).replicas)
        release.set()
    assert loads == [3, 50]


@pytest.mark.slow
def test_least_loaded_counts_a_calls_sequences(tiny):
    with Runner(bentobelt.LanguageModel, init={"model": str(tiny)}, replicas=2) as runner:
        streams = []
        for n in (128, 1, 1, 1):
            requests = runner.prompter.run().text_requests("a", parse(TextOptions, {"n": n, "max_tokens": 2}))
            streams.append(runner.outputs.stream(requests))
            next(streams[-1])
        assert sorted(replica.load for replica in served_model_of(runner).replicas) == [3, 128]
