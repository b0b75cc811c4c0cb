"""The sequences that are not running: who is next, who is turned away, and what holds the rest."""

import itertools
import math
from collections import Counter
from enum import StrEnum

from adaptive_batching.tokens.fairness import FairQueue
from adaptive_batching.tokens.sequence import Sequence
from adaptive_batching.tokens.step import Limits

CANDIDATES, CANDIDATES_PER_CALLER = 16, 8  # how far admission looks past a sequence that does not fit


class Hold(StrEnum):
    SLOTS = "slots"
    CACHE = "cache"
    BUDGET = "step_budget"
    FLOOR = "speed_floor"
    FILL = "fill"
    LIVE = "live_traffic"
    READER = "slow_reader"


class Waiting:
    """Everything here is kept twice, indexed by `bulk`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.queues = FairQueue(), FairQueue()
        self.preempted: tuple[list[Sequence], list[Sequence]] = [], []
        self.holds = [Hold.BUDGET, Hold.BUDGET]
        self.paused: dict[Sequence, None] = {}  # the longest paused first. They are in neither queue
        self._last_arrival, self._flushing = -math.inf, False

    def __len__(self) -> int:
        return sum(map(len, self.queues)) + sum(map(len, self.preempted)) + len(self.paused)

    def add(self, sequence: Sequence, now: float, running: int) -> Sequence | None:
        """Past the limit one must be removed, and is returned: a paused one, bulk, the heaviest caller's newest."""
        live, bulk = self.queues
        self._flushing &= bool(live or bulk)
        self._last_arrival = now
        self.queues[sequence.bulk].add(sequence)
        if len(self) + running <= self._limits.max_running + self._limits.max_waiting:
            return None
        if self.paused:
            return next(iter(self.paused))
        # Bulk work keeps a sixteenth of the queue, or steady live traffic would starve it at the door.
        refused = (bulk if len(bulk) > self._limits.max_waiting // 16 or not live else live).heaviest(sequence)
        self.queues[refused.bulk].take(refused, served=False)
        return refused

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence for good, whether it waits or not."""
        if sequence in self.paused:
            del self.paused[sequence]
            return
        if sequence in self.preempted[sequence.bulk]:
            self.preempted[sequence.bulk].remove(sequence)
        self.queues[sequence.bulk].leave(sequence)

    def pause(self, sequence: Sequence) -> None:
        self.queues[sequence.bulk].leave(sequence)
        self.paused[sequence] = None

    def resume(self, sequence: Sequence) -> None:
        """It waits for its caller's turn again, so that a slow reader gains nothing over the others."""
        if sequence in self.paused:
            del self.paused[sequence]
            self.queues[sequence.bulk].add(sequence)

    def take(self, sequence: Sequence) -> None:
        if sequence in self.preempted[sequence.bulk]:
            self.preempted[sequence.bulk].remove(sequence)
        else:
            self.queues[sequence.bulk].take(sequence)

    def candidates(self, bulk: bool) -> list[Sequence]:
        """The next few, in turn. Nothing passes a preempted sequence, whose stream has already begun."""
        if self.preempted[bulk] or not self._flushing:
            return self.preempted[bulk][:CANDIDATES]
        return list(itertools.islice(self.queues[bulk].front(CANDIDATES_PER_CALLER), CANDIDATES))

    def release(self, now: float) -> float:
        """Fill-then-flush. Returns the seconds for which new sequences are still held."""
        left = self._last_arrival + self._limits.flush_after - now
        self._flushing |= left <= 0 or sum(map(len, self.queues)) >= self._limits.fill
        return 0 if self._flushing else left

    def why(self, sequence: Sequence) -> Hold:
        if sequence in self.paused:
            return Hold.READER
        held = not self._flushing and sequence not in self.preempted[sequence.bulk]
        return Hold.FILL if held and self._limits.fill else self.holds[sequence.bulk]

    def reasons(self) -> Counter[Hold]:
        counts = Counter({Hold.READER: len(self.paused)})
        for queue, preempted, hold in zip(self.queues, self.preempted, self.holds, strict=True):
            counts[hold] += len(preempted)
            counts[Hold.FILL if self._limits.fill and not self._flushing else hold] += len(queue)
        return +counts
