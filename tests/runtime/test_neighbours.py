"""One call cannot take more than its share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bentobelt
from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.sequence import Sequence
from adaptive_batching.tokens.step import Limits
from bentobelt import Batching, Overloaded, Runnable, Runner, Settings, method
from bentobelt.generation.options import TextOptions, parse
from bentobelt.runtime.pacing import Pacing
from bentobelt.serving.bodies import Budget
from tests.waiting import eventually

MIB = 2**20


class Shared(Runnable):
    @method
    def endless(self):
        while True:
            yield 1

    @method(batch=Batching(max_size=64))
    def sizes(self, rows):
        return [len(rows)] * len(rows)

    @method(batch=Batching(max_size=64))
    def hold(self, rows, release):
        release.wait()
        return rows


def test_batches_are_cut_only_while_a_stream_is_open_on_their_device():
    with Runner(Shared, settings=Settings(target_gap_ms=1e-6)) as runner:
        assert set(runner.sizes.run([0] * 64)) == {64}
        stream = runner.endless.stream()
        next(stream)
        assert set(runner.sizes.run([0] * 64)) == {1}
        stream.close()
        eventually(lambda: set(runner.sizes.run([0] * 64)) == {64})


def test_busy_methods_divide_half_of_the_gap_among_them():
    pacing = Pacing(0.2)
    with pacing.stream():
        assert [pacing.batch_seconds(seat) for seat in "aba"] == [0.1, 0.05, 0.05]
        pacing.rest("b")
        assert pacing.batch_seconds("a") == 0.1


def test_a_step_is_shorter_by_the_time_that_batches_took_but_keeps_half():
    def prompt_tokens(shared_seconds):
        scheduler = Scheduler(Limits(target_gap=0.2), BlockPool(999, 16))
        stream = Sequence([1], 99)
        scheduler.add(stream, 0)
        scheduler.commit(scheduler.schedule(0), 0.001)  # so a token takes 1 ms
        stream.tokens.append(1)
        scheduler.add(Sequence([2] * 999, 1), 0)
        return sum(chunk.stop - chunk.start for chunk in scheduler.schedule(0, shared_seconds))

    assert [prompt_tokens(seconds) for seconds in (0, 0.05, 9)] == pytest.approx([200, 150, 100], abs=1)


def test_least_loaded_counts_a_calls_rows():
    release = threading.Event()
    with Runner(Shared, replicas=2) as runner, ThreadPoolExecutor(4) as pool:
        for count, rows in enumerate((50, 1, 1, 1), 1):
            pool.submit(runner.hold.run, [0] * rows, release)
            eventually(lambda: sum(replica.load for replica in runner._replicas) == 49 + count)  # noqa: B023
        loads = sorted(replica.load for replica in runner._replicas)
        release.set()
    assert loads == [3, 50]


def test_least_loaded_counts_a_calls_sequences(tiny):
    with Runner(bentobelt.LanguageModel, init={"model": str(tiny)}, replicas=2) as runner:
        streams = []
        for n in (128, 1, 1, 1):
            requests = runner.prompter.run().text_requests("a", parse(TextOptions, {"n": n, "max_tokens": 2}))
            streams.append(runner.outputs.stream(requests))
            next(streams[-1])
        assert sorted(replica.load for replica in runner._replicas) == [3, 128]


def test_large_bodies_share_a_budget_and_leave_room_for_smaller_ones():
    budget = Budget(16 * MIB)
    for account in range(7):
        budget.charge(account, 16 * MIB, 16 * MIB)
    with pytest.raises(Overloaded, match="8 times max_body_bytes"):
        budget.charge("large", 0, 16 * MIB)
    for account in range(7, 22):
        budget.charge(account, MIB, MIB)
    for _ in range(2):
        with budget.account() as last:
            budget.charge(last, MIB, MIB)
            with pytest.raises(Overloaded):
                budget.charge("medium", 0, MIB)
            budget.charge("small", 2**16, 2**16)


def test_a_body_that_is_announced_and_never_sent_holds_nothing():
    budget = Budget(16 * MIB)
    for account in range(100):
        budget.charge(account, 0, 16 * MIB)
    for account in range(7):
        budget.charge(account, 16 * MIB, 16 * MIB)
    with pytest.raises(Overloaded):
        budget.charge(7, 1, 16 * MIB)
