from collections import Counter

import pytest

from bentobelt.runtime.declaration import Method
from bentobelt.runtime.replicas.processes.choice import Load, choose

PLAIN = Method(print, shares_threads="before_reply")
ASYNC = Method(print, concurrency=9)


def idle():
    return Load()


def busy(name="work", calls=1):
    return Load(calls, Counter({name: calls}), Counter(before_reply=calls))


def with_task():
    return Load(1, threads=Counter(after_reply=1))


@pytest.mark.parametrize(
    ("loads", "method", "waiting", "expected"),
    [
        ([idle(), idle()], PLAIN, 1, 0),
        ([busy(), idle()], PLAIN, 1, 1),
        ([busy(), busy("another")], PLAIN, 2, None),  # whichever is free first gets it
        ([busy(calls=2), busy()], PLAIN, 3, 1),
        ([busy(calls=2), busy(calls=2)], PLAIN, 99, None),
        ([with_task(), busy()], PLAIN, 1, None),
        ([with_task(), with_task()], PLAIN, 1, 0),
        ([busy(calls=3), busy(calls=2)], ASYNC, 1, 1),
        ([with_task(), idle()], ASYNC, 1, 1),
        ([], PLAIN, 1, None),
    ],
)
def test_a_call_goes_to_the_worker_that_can_start_it_soonest(loads, method, waiting, expected):
    chosen = choose(loads, "work", method, threads=1, waiting=waiting, in_turn=False)
    assert chosen is (None if expected is None else loads[expected])


def test_in_turn_takes_the_first_with_room():
    loads = [busy(calls=9), busy(calls=5), idle()]
    assert choose(loads, "work", ASYNC, threads=1, waiting=1, in_turn=True) is loads[1]
