import pytest

from adaptive_batching import Batching
from adaptive_batching.calls import Batch
from tests.adaptive_batching.bench import Bench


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


@pytest.mark.parametrize("fields", [{"max_size": 0}, {"max_wait_ms": -1}, {"max_padded": 5}, {"sizes": (64,)}])
def test_impossible_batching_is_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Batching(**fields)


def test_batches_are_cut_to_the_time_that_they_are_given_from_the_first_on():
    bench = Bench(max_size=512)
    future = bench.submit(list(range(600)))
    while not future.done():
        bench.run(bench.queue.take(0.075))
    sizes = [len(batch) for batch in bench.batches]
    assert sizes[:3] == [1, 2, 4]
    assert 50 <= max(sizes) <= 55  # the model takes 20 ms, and 1 ms a row
    assert future.result() == list(range(600))


@pytest.mark.parametrize("length", [None, abs])
def test_no_batch_is_cut_below_the_size_that_it_would_be_filled_up_to(length):
    bench = Bench(sizes=(32,), length=length)
    future = bench.submit([1] * 64)
    while not future.done():
        bench.run(bench.queue.take(0.001))
    assert len(bench.batches) == 2
