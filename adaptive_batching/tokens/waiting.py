"""The sequences that are not running: who is next, who is turned away, and what holds the rest."""

import itertools
import math
from collections import Counter
from enum import StrEnum

from adaptive_batching.tokens.fairness import FairQueue
from adaptive_batching.tokens.limits import Limits
from adaptive_batching.tokens.sequence import Caller, Sequence, Tier

# How far admission looks past a sequence that does not fit.
CANDIDATES = 16
CANDIDATES_PER_CALLER = 8


class WaitReason(StrEnum):
    """Why a sequence waits."""

    SLOTS = "slots"
    CACHE = "cache"
    BUDGET = "step_budget"
    PREFIX = "shared_prefix"
    FLOOR = "speed_floor"
    FILL = "fill"
    LIVE = "live_traffic"
    READER = "slow_reader"


class Waiting:
    """A waiting sequence is queued, preempted or paused. Each tier has its own queue and its own preempted ones."""

    def __init__(self, limits: Limits) -> None:
        self.reasons_by_tier = dict.fromkeys(Tier, WaitReason.BUDGET)  # what holds the sequence whose turn it is
        self._limits = limits
        self._queues = {tier: FairQueue() for tier in Tier}
        self._preempted: dict[Tier, list[Sequence]] = {tier: [] for tier in Tier}
        self._paused: dict[Sequence, None] = {}  # the longest paused first
        self._last_arrival = -math.inf
        self._is_flushing = False  # if not, queued sequences are held until `fill` of them have come

    def __len__(self) -> int:
        return self._queued + sum(map(len, self._preempted.values())) + len(self._paused)

    def add(self, sequence: Sequence, now: float, running: int) -> Sequence | None:
        """Past the limit one must be removed, and is returned. It is of whoever holds the most places."""
        if not self._queued:
            self._is_flushing = False
        self._last_arrival = now
        self._queues[sequence.tier].add(sequence)
        if len(self) + running <= self._limits.max_sequences:
            return None
        tier = self._tier_to_shorten()
        paused = [each for each in self._paused if each.tier is tier]
        if sequence.tier is Tier.BULK and tier is Tier.LIVE:  # bulk work never ends a stream that has begun
            paused = []
        queue = self._queues[tier]
        caller = _heaviest(queue.waiting_by_caller() + Counter(each.caller for each in paused), sequence.caller)
        if longest_paused := next((each for each in paused if each.caller == caller), None):
            return longest_paused
        refused = queue.newest(caller)
        queue.take(refused, served=False)
        return refused

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence for good, whether it waits or not."""
        if sequence in self._paused:
            del self._paused[sequence]
            return
        if sequence in self._preempted[sequence.tier]:
            self._preempted[sequence.tier].remove(sequence)
        self._queues[sequence.tier].leave(sequence)

    def take(self, sequence: Sequence) -> None:
        """It starts to run."""
        if sequence in self._preempted[sequence.tier]:
            self._preempted[sequence.tier].remove(sequence)
        else:
            self._queues[sequence.tier].take(sequence)

    def join(self, sequence: Sequence) -> None:
        """It is a fork of one that has had its turn. Its caller is remembered until it is removed."""
        self._queues[sequence.tier].add(sequence)
        self._queues[sequence.tier].take(sequence, served=False)

    def put_back(self, sequence: Sequence) -> None:
        """It was preempted, and is the next of its tier."""
        self._preempted[sequence.tier].insert(0, sequence)

    def pause(self, sequence: Sequence) -> None:
        self._queues[sequence.tier].leave(sequence)
        self._paused[sequence] = None

    def resume(self, sequence: Sequence) -> None:
        """It waits for its caller's turn again, so that a slow reader gains nothing over the others."""
        if sequence in self._paused:
            del self._paused[sequence]
            self._queues[sequence.tier].add(sequence)

    def charge(self, tier: Tier, caller: Caller, tokens: int) -> None:
        self._queues[tier].charge(caller, tokens)

    def candidates(self, tier: Tier) -> list[Sequence]:
        """The next few, in turn. Nothing passes a preempted sequence, whose stream has already begun."""
        if self._preempted[tier]:
            return self._preempted[tier][:CANDIDATES]
        if not self._is_flushing:
            return []
        return list(itertools.islice(self._queues[tier].front(CANDIDATES_PER_CALLER), CANDIDATES))

    def flush_if_due(self, now: float) -> None:
        """Stop holding the queued sequences, if enough have come or none has for long enough."""
        if self._queued >= self._limits.fill or now >= self._flush_time:
            self._is_flushing = True

    def seconds_until_ready(self, now: float) -> float:
        """Until there is a candidate, if no more sequences come."""
        if any(self._preempted.values()):
            return 0
        if not self._queued:
            return math.inf
        self.flush_if_due(now)
        return 0 if self._is_flushing else self._flush_time - now

    def reasons(self) -> Counter[WaitReason]:
        """How many sequences wait for each reason."""
        counts = Counter({WaitReason.READER: len(self._paused)})
        is_filling = self._limits.fill and not self._is_flushing
        for tier, reason in self.reasons_by_tier.items():
            counts[reason] += len(self._preempted[tier])
            counts[WaitReason.FILL if is_filling else reason] += len(self._queues[tier])
        return Counter({reason: count for reason, count in counts.items() if count})

    @property
    def _queued(self) -> int:
        return sum(map(len, self._queues.values()))

    @property
    def _flush_time(self) -> float:
        return self._last_arrival + self._limits.flush_after

    def _tier_to_shorten(self) -> Tier:
        """Bulk work keeps a sixteenth of the places, or steady live traffic would starve it at the door."""
        bulk = len(self._queues[Tier.BULK]) + sum(each.tier is Tier.BULK for each in self._paused)
        if bulk > self._limits.max_waiting // 16 or not self._queues[Tier.LIVE]:
            return Tier.BULK
        return Tier.LIVE


def _heaviest(places: Counter[Caller], newcomer: Caller) -> Caller:
    """The user with the most places, of the key with the most. A tie goes against the newcomer."""
    by_key: Counter[str] = Counter()
    for caller, count in places.items():
        by_key[caller.key] += count
    key = max(by_key, key=lambda each: (by_key[each], each == newcomer.key))
    return max((each for each in places if each.key == key), key=lambda each: (places[each], each == newcomer))
