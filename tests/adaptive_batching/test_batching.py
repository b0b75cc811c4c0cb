import asyncio
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from adaptive_batching import Batcher, Batching, QueueFull
from adaptive_batching.calls import Batch, BatchQueue, WrongResult
from adaptive_batching.cost import CostModel


class Bench:
    """A queue on a clock of its own, with a model that takes 20 ms and 1 ms a row."""

    def __init__(self, function=lambda rows, **_: rows, max_waiting=1000, **batching):
        self.now, self.function, self.batches = 0.0, function, []
        self.queue = BatchQueue("Model.embed", Batching(**batching), max_waiting, lambda: self.now)

    def submit(self, rows, **options):
        return self.queue.submit(rows, options)

    def run(self, batch):
        self.batches.append(batch.inputs())
        self.now += 0.020 + 0.001 * batch.size
        try:
            self.queue.finish(batch, self.function(batch.inputs(), **batch.options))
        except Exception as error:
            self.queue.fail(batch, error)

    def drain(self):
        while (taken := self.queue.take()) != math.inf:
            if isinstance(taken, Batch):
                self.run(taken)
            else:
                self.now += taken + 1e-9

    def closed_loop(self, clients, rounds):
        """Each client calls again a moment after its answer. Returns the latencies."""
        due, futures, latencies = [self.now + 0.0005 * each for each in range(clients)], {}, []
        while len(latencies) < rounds * clients:
            while due and due[0] <= self.now:
                futures[self.submit([0])] = due.pop(0)
            taken = self.queue.take()
            if not isinstance(taken, Batch):
                self.now = min([self.now + taken + 1e-9, *due[:1]])
                continue
            while due and due[0] <= self.now + 0.020:
                futures[self.submit([0])] = due.pop(0)
            self.run(taken)
            for order, future in enumerate([each for each in futures if each.done()], 1):
                latencies.append(self.now - futures.pop(future))
                due.append(self.now + 0.0005 * order)
            due.sort()
        self.drain()
        return latencies


def test_a_lone_caller_never_waits_even_after_a_burst():
    bench = Bench()
    assert bench.closed_loop(1, 20) == pytest.approx([0.021] * 20)
    bench.closed_loop(16, 10)
    bench.now += 0.02
    assert bench.closed_loop(1, 20) == pytest.approx([0.021] * 20)


def test_it_waits_for_a_crowd_that_is_on_its_way():
    bench = Bench()
    bench.closed_loop(8, 30)
    assert [len(batch) for batch in bench.batches[-12:-2]] == [8] * 10


def test_it_does_not_wait_when_a_batch_has_no_fixed_cost():
    bench = Bench()
    for size in [1, 8, 2, 16] * 4:
        for _ in range(size):
            bench.submit([0])
        while not isinstance(batch := bench.queue.take(), Batch):
            bench.now += batch + 1e-9
        bench.now += 0.001 * size
        bench.queue.finish(batch, batch.inputs())
        bench.now += 0.0005
    bench.submit([0])
    assert isinstance(bench.queue.take(), Batch)


def test_batches_shrink_to_a_latency_target_and_nothing_is_shed():
    bench = Bench(max_size=64, target_latency_ms=70)
    bench.closed_loop(2, 3)
    futures = [bench.submit([index]) for index in range(200)]
    bench.drain()
    assert [future.result() for future in futures] == [[index] for index in range(200)]
    assert {len(batch) for batch in bench.batches[-8:-1]} <= {14, 15}


def test_a_target_that_cannot_be_met_leaves_batches_whole():
    bench = Bench(max_size=16, target_latency_ms=5)
    bench.closed_loop(64, 5)
    assert len(bench.batches[-4]) == 16


def test_fill_then_flush_runs_when_full_or_quiet():
    bench = Bench(max_size=3, flush_after_ms=500)
    bench.submit([1])
    bench.now = 0.4
    bench.submit([2])
    assert bench.queue.take() == pytest.approx(0.5)
    bench.submit([3, 4])
    assert bench.queue.take().inputs() == [1, 2, 3]
    bench.now = 0.91
    assert bench.queue.take().inputs() == [4]


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_a_large_call_is_split_and_joined_in_order(container):
    bench = Bench(max_size=4)
    small, large = bench.submit(container([100])), bench.submit(container(range(10)))
    bench.drain()
    assert [len(batch) for batch in bench.batches] == [4, 4, 3]
    assert type(large.result()) is type(container([0]))
    assert (list(small.result()), list(large.result())) == ([100], list(range(10)))


def test_only_calls_with_equal_options_and_like_rows_share_a_batch():
    bench = Bench()
    for option in (1, True, 1.0, 1, np.ones(2), np.ones(2), np.zeros(2)):
        bench.submit([0], option=option)
    for rows in (np.ones((1, 2)), np.ones((1, 3)), np.ones((1, 2), int), np.ones((1, 2))):
        bench.submit(rows)
    bench.drain()
    assert [len(batch) for batch in bench.batches] == [2, 1, 1, 2, 1, 2, 1, 1]


def test_similar_lengths_run_together_and_an_odd_one_is_not_starved():
    bench = Bench(max_size=4, length=len, max_padded=200)
    odd = bench.submit(["x" * 300])
    bench.submit(["a", "b" * 50] * 4)
    bench.drain()
    assert odd.done()
    assert bench.batches == [["x" * 300], ["a"] * 4, ["b" * 50] * 4]


def test_fixed_sizes_are_the_only_ones_seen():
    bench = Bench(sizes=(4, 8))
    future = bench.submit(list(range(13)))
    bench.drain()
    assert [len(batch) for batch in bench.batches] == [8, 8]
    assert future.result() == list(range(13))


def test_out_of_memory_splits_the_batch_and_lowers_the_cap():
    def model(rows):
        if len(rows) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return rows

    bench = Bench(model, max_size=16)
    future = bench.submit(list(range(40)))
    bench.drain()
    assert future.result() == list(range(40))
    assert [len(batch) for batch in bench.batches] == [16, 8, 8] + [4] * 10


@pytest.mark.parametrize(
    "model", [lambda rows: rows[1:], lambda rows: rows + rows, lambda rows: None, lambda rows: "ab"]
)
def test_a_result_of_the_wrong_length_is_an_error_that_names_the_method(model):
    bench = Bench(model)
    futures = [bench.submit([index]) for index in range(2)]
    bench.drain()
    for future in futures:
        with pytest.raises(WrongResult, match=r"Model\.embed must return one result for each row"):
            future.result()


def test_results_survive_a_model_that_reuses_its_buffer():
    buffer = np.zeros(2)
    bench = Bench(lambda rows: np.multiply(rows, 1, out=buffer), max_size=2)
    future = bench.submit(np.arange(4.0))
    bench.drain()
    assert future.result().tolist() == [0, 1, 2, 3]


def test_the_queue_has_a_limit_and_a_cancelled_call_leaves_it():
    bench = Bench(max_waiting=1)
    first = bench.submit([1])
    with pytest.raises(QueueFull):
        bench.submit([2])
    first.cancel()
    bench.submit([3])
    bench.drain()
    assert bench.batches == [[3]]


@pytest.mark.parametrize("seed", range(40))
def test_every_call_gets_its_own_rows_once_and_no_limit_is_passed(seed):
    chance, succeeded = random.Random(seed), []
    most = chance.randint(1, 12)
    batching = chance.choice(
        [{}, {"length": len}, {"length": len, "max_padded": 40}, {"sizes": (1, most)}, {"flush_after_ms": 5}]
    )

    def model(rows, tag):
        assert all(row.startswith(tag) for row in rows)
        if any("!" in row for row in rows):
            raise ValueError("bad row")
        if len(rows) > 7:
            raise MemoryError
        succeeded.extend(dict.fromkeys(rows))
        return [row.upper() for row in rows]

    bench, calls = Bench(model, max_size=most, target_latency_ms=chance.choice([None, 50]), **batching), {}
    for number in range(80):
        tag = chance.choice("ab")
        rows = [
            f"{tag}{number}.{row}" + "x" * chance.randint(0, 20) + "!" * (chance.random() < 0.02)
            for row in range(chance.choice([0, 1, 1, 3, 20]))
        ]
        calls[bench.submit(rows, tag=tag)] = rows
        if chance.random() < 0.1:
            chance.choice(list(calls)).cancel()
        if chance.random() < 0.5 and isinstance(batch := bench.queue.take(), Batch):
            bench.run(batch)
    bench.drain()
    for future, rows in calls.items():
        if not future.cancelled():
            assert (
                str(future.exception(0)) == "bad row"
                if "!" in "".join(rows)
                else future.result(0) == [row.upper() for row in rows]
            )
    assert len(succeeded) == len(set(succeeded))
    for batch in bench.batches:
        assert len(batch) in batching.get("sizes", range(1, most + 1))
        assert len(batch) == 1 or len(batch) * max(map(len, batch)) <= batching.get("max_padded", math.inf)


def test_threads_and_coroutines_land_in_one_batch():
    batches = []

    async def coroutines(batcher):
        return await asyncio.gather(*(batcher.async_run([index]) for index in range(4, 8)))

    def model(rows):
        batches.append((sorted(rows), threading.current_thread().name))
        return [-row for row in rows]

    with Batcher(model, Batching(max_size=8, flush_after_ms=60_000)) as batcher, ThreadPoolExecutor(4) as pool:
        threads = pool.map(batcher.run, [[index] for index in range(4)])
        results = asyncio.run(coroutines(batcher))
        assert [*threads, *results] == [[-index] for index in range(8)]
    assert [rows for rows, _ in batches] == [list(range(8))]
    with pytest.raises(RuntimeError, match="closed"):
        batcher.run([1])


@pytest.mark.parametrize("fields", [{"max_size": 0}, {"max_wait_ms": -1}, {"max_padded": 5}, {"sizes": (64,)}])
def test_impossible_batching_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Batching(**fields)


def test_the_cost_model_remembers_other_sizes_and_follows_the_machine():
    cost = CostModel(1)
    for size in [64, 16, *[1] * 500]:
        cost.observe(0.02 + 0.001 * size, size)
    assert cost.predict(32) == pytest.approx(0.052, rel=0.01)
    for _ in range(50):
        cost.observe(2 * (0.02 + 0.001 * 64), 64)
    assert cost.predict(64) == pytest.approx(0.168, rel=0.05)
