import math
import random

import numpy as np
import pandas as pd
import pytest
import torch

from adaptive_batching import Batching, QueueFull
from adaptive_batching.calls import Batch, BatchQueue, WrongResult
from tests.adaptive_batching.bench import Bench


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


def test_an_exception_in_a_rows_place_fails_that_call_alone_and_nothing_runs_again():
    error = ValueError("odd")
    queue = BatchQueue("f", Batching(max_size=4), max_waiting=9)
    good, bad = queue.submit([0], {}), queue.submit([2, 1, 4, 6, 8], {})
    batch = queue.take()
    queue.finish(batch, [error if row % 2 else -row for row in batch.inputs()])
    assert (good.result(), bad.exception(), queue.take()) == ([0], error, math.inf)


@pytest.mark.parametrize("error", [ValueError("bad"), MemoryError()])
def test_without_retry_a_failed_batch_fails_its_calls_and_no_row_runs_again(error):
    def model(rows):
        if -1 in rows:
            raise error
        return rows

    bench = Bench(model, max_size=4, retry=False)
    futures = [bench.submit([row]) for row in (0, 1, -1, 3, 4)]
    bench.drain()
    assert bench.batches == [[0, 1, -1, 3], [4]]
    assert [future.exception() for future in futures] == [error] * 4 + [None]


@pytest.mark.parametrize("container", [list, tuple, lambda rows: np.array(rows, object), pd.Series])
@pytest.mark.parametrize("retry", [False, True])
def test_an_exception_in_a_rows_place_fails_only_its_call_in_any_container(container, retry):
    error = ValueError("bad")
    bench = Bench(lambda rows: container([error if row < 0 else row for row in rows]), retry=retry)
    good, bad, other = bench.submit([1]), bench.submit([2, -1]), bench.submit([3])
    bench.drain()
    assert len(bench.batches) == 1
    assert (list(good.result()), bad.exception(), list(other.result())) == ([1], error, [3])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda rows: (list(rows.x), list(rows.x)), "read in two ways"),
        (lambda rows: rows.sort_values("x"), "in the order of its rows"),
    ],
)
def test_without_retry_results_that_could_reach_the_wrong_caller_are_refused(model, message):
    bench = Bench(model, retry=False)
    futures = [bench.submit(pd.DataFrame({"x": [row]})) for row in (2, 1)]
    bench.drain()
    assert len(bench.batches) == 1
    assert all(message in str(future.exception()) for future in futures)


@pytest.mark.parametrize("seed", range(20))
def test_keep_order_runs_each_row_once_with_its_call_and_in_order_whatever_the_slots(seed):
    chance = random.Random(seed)
    most = chance.randint(2, 9)
    length = (lambda row: row[2]) if seed % 2 else None
    bench = Bench(
        max_size=most, keep_order=True, retry=False, length=length, target_latency_ms=chance.choice([25, None])
    )
    calls = [[(call, place, chance.randint(1, 99)) for place in range(chance.randint(1, 20))] for call in range(30)]
    futures = [bench.submit(rows) for rows in calls]
    while not all(future.done() for future in futures):
        running = [batch for _ in range(3) if isinstance(batch := bench.queue.take(), Batch)]
        in_progress = [call for batch in running for call in batch.calls]
        assert len(in_progress) == len(set(in_progress))
        for batch in chance.sample(running, len(running)):
            bench.run(batch)
        bench.now += 0.01
    assert [future.result() for future in futures] == calls
    assert max(map(len, bench.batches)) <= most
    for number, rows in enumerate(calls):
        pieces = [own for batch in bench.batches if (own := [row for row in batch if row[0] == number])]
        assert pieces == [rows[start : start + most] for start in range(0, len(rows), most)]
    for batch in bench.batches:
        assert batch == sorted(batch, key=lambda row: [each[0] for each in batch].index(row[0]))


def test_keep_order_still_groups_whole_calls_by_length():
    bench = Bench(max_size=4, keep_order=True, length=len)
    for rows in (["a", "b"], ["long" * 50, "c"], ["d", "e"], ["f", "long" * 50]):
        bench.submit(rows)
    bench.drain()
    assert bench.batches == [["a", "b", "d", "e"], ["long" * 50, "c", "f", "long" * 50]]
