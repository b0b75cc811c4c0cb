"""Figures on a scheduler, as plain data."""

from collections import Counter
from dataclasses import dataclass, field

from adaptive_batching.tokens.waiting import WaitReason


@dataclass
class Totals:
    """Counted since the start. All but `preemptions` are tokens."""

    prompt: int = 0  # cached or computed
    cached: int = 0
    computed: int = 0
    recomputed: int = 0
    drafted: int = 0
    accepted: int = 0  # of those
    preemptions: int = 0


@dataclass(frozen=True)
class SchedulerStats:
    """At one moment."""

    running: int = 0
    waiting: Counter[WaitReason] = field(default_factory=Counter)
    cache_use: float = 0.0
    totals: Totals = field(default_factory=Totals)
