"""Which worker gets a call. Plain data in, a choice out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bentobelt.runtime.declaration import Method


@dataclass(eq=False)
class Load:
    """What one worker has in hand."""

    calls: int = 0
    slots: Counter[str] = field(default_factory=Counter)  # by method, its calls that hold one
    threads: Counter[str | None] = field(default_factory=Counter)  # its calls, by how they share threads


def choose(loads: Sequence[Load], name: str, method: Method, threads: int, waiting: int, in_turn: bool) -> Load | None:
    """None if the call is to wait. Of equals, and of all with room if `in_turn`, the first is taken.

    `threads` is how many the plain methods of each worker share. `waiting` counts the method's queue.
    """
    if method.self_scheduled:
        free = list(loads)
    elif method.shares_threads == "before_reply":
        # A task or a generator could keep it waiting for long, while another worker is about to be free.
        loads = [load for load in loads if load.threads["after_reply"] < threads] or loads
        # Once every worker has a next call anyway, each parses one while it runs another, as under BentoML.
        ahead = waiting > len(loads)
        free = [
            load
            for load in loads
            if load.slots[name] < method.concurrency + ahead and load.threads["before_reply"] < threads + ahead
        ]
    else:
        free = [load for load in loads if load.slots[name] < method.concurrency]
    if in_turn:
        return next(iter(free), None)
    return min(free, key=lambda load: (load.slots.total(), load.calls), default=None)
