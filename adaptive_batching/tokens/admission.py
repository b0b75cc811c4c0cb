"""Which sequences hold a slot and blocks: admitting those that wait, and preempting those that must make way."""

import math
from collections import Counter

from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.builder import StepBuilder
from adaptive_batching.tokens.bulk import BulkShare
from adaptive_batching.tokens.cache.forecast import Forecast, OutputLengths
from adaptive_batching.tokens.cache.manager import Allocation, CacheManager
from adaptive_batching.tokens.limits import Limits
from adaptive_batching.tokens.plan import Work
from adaptive_batching.tokens.sequence import Sequence, Tier
from adaptive_batching.tokens.waiting import Waiting, WaitReason

MAX_OVERTAKEN = 16  # smaller sequences that may pass one which waits for cache, before the cache is saved up for it


class Admission:
    def __init__(self, limits: Limits, cache: CacheManager, waiting: Waiting, bulk: BulkShare, cost: CostModel) -> None:
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preempted: list[Sequence] = []  # in this step
        self.output_lengths = OutputLengths()
        self._limits = limits
        self._cache = cache
        self._waiting = waiting
        self._bulk = bulk
        self._cost = cost
        self._overtaken: Counter[Sequence] = Counter()
        self._forecast: Forecast | None = None  # for the running sequences as they are
        self._saving_for: Sequence | None = None  # bulk work whose turn it is in this step, and which lacks cache

    def begin_step(self) -> None:
        """Find blocks for the tokens that the last step added. Preemption is the last resort: bulk, then the newest."""
        self.preempted = []
        self._forecast = None
        self._saving_for = None
        if self._cache.states:
            self._cache.states.drop_saves()
        for sequence in list(self.running):
            while sequence in self.running and not (sequence.awaits_last_token or self._cache.grow(sequence)):
                victims = self.yielding() or list(self.running)
                self._preempt(victims[-1])

    def yielding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if self._bulk.yields(sequence)]

    def stop(self, sequence: Sequence, keep_cached: bool = True) -> None:
        """Take its slot and its blocks, if it has them."""
        self.running.pop(sequence, None)
        self._cache.release(sequence, keep_cached)
        self._forecast = None

    def forget(self, sequence: Sequence) -> None:
        self._overtaken.pop(sequence, None)

    def fork(self, parent: Sequence, child: Sequence) -> tuple[int, int] | None:
        """As `CacheManager.fork`. If that cannot be, the child waits as if it had been preempted."""
        self._bulk.pass_on(parent, child)
        if parent not in self.running or not self._cache.pool.free:
            self._waiting.put_back(child)
            return None
        self.running[child] = None
        self._forecast = None
        return self._cache.fork(parent, child)

    def admit_owed_bulk(self, step: StepBuilder) -> None:
        if admitted := self._admit_one(step, Tier.BULK):
            self._bulk.promote(admitted)
        elif self._waiting.reasons_by_tier[Tier.BULK] is WaitReason.CACHE:
            self._saving_for = next(iter(self._waiting.candidates(Tier.BULK)), None)

    def admit(self, step: StepBuilder, tier: Tier, max_prefill: float = math.inf) -> None:
        """As many as fit, of those that have no more than `max_prefill` tokens to compute."""
        while self._admit_one(step, tier, max_prefill):
            pass

    def _admit_one(self, step: StepBuilder, tier: Tier, max_prefill: float = math.inf) -> Sequence | None:
        """Start the first candidate that nothing holds. Otherwise, note what holds the one whose turn it is."""
        passed_over = self._saving_for if tier is Tier.LIVE else None  # the first that waits for cache
        if passed_over and not self._may_be_overtaken(passed_over):
            self._waiting.reasons_by_tier[tier] = WaitReason.CACHE
            return None
        for place, sequence in enumerate(self._waiting.candidates(tier)):
            reason = self._wait_reason_after_preempting(step, sequence, max_prefill)
            if reason is None:
                if passed_over:
                    self._overtaken[passed_over] += 1
                self._start(step, sequence)
                return sequence
            if place == 0:
                self._waiting.reasons_by_tier[tier] = reason
            holds_only_it = reason is WaitReason.PREFIX or (reason is WaitReason.BUDGET and max_prefill < math.inf)
            if reason is WaitReason.CACHE and self._may_be_overtaken(sequence):
                passed_over = passed_over or sequence
            elif not holds_only_it:
                break
        return None

    def _may_be_overtaken(self, sequence: Sequence) -> bool:
        return self._overtaken[sequence] < MAX_OVERTAKEN

    def _start(self, step: StepBuilder, sequence: Sequence) -> None:
        self._waiting.take(sequence)
        self._cache.allocate(sequence)
        self.running[sequence] = None
        self._forecast = None
        step.add_prefills([sequence])

    def _preempt(self, sequence: Sequence) -> None:
        self.stop(sequence)
        self._waiting.put_back(sequence)
        self.preempted.append(sequence)

    def _wait_reason_after_preempting(
        self, step: StepBuilder, sequence: Sequence, max_prefill: float
    ) -> WaitReason | None:
        """For a live sequence, bulk ones are preempted, newest first, while it lacks a slot or cache."""
        while True:
            reason = self._wait_reason(step, sequence, max_prefill)
            if reason not in (WaitReason.SLOTS, WaitReason.CACHE) or sequence.tier is Tier.BULK:
                return reason
            victims = self.yielding()
            if not victims:
                return reason
            self._preempt(victims[-1])

    def _wait_reason(self, step: StepBuilder, sequence: Sequence, max_prefill: float) -> WaitReason | None:
        """What keeps it from starting in this step, if anything does."""
        if sequence.awaits_last_token:  # it has been preempted, and will have ended by the next step
            return WaitReason.BUDGET
        is_full = sum(each.slots for each in self.running) + sequence.slots > self._limits.max_running
        lacks_state = self._cache.states is not None and not self._cache.states.has_room
        if (is_full or lacks_state) and (sequence.tier is Tier.BULK or not self.yielding()):
            return WaitReason.SLOTS if is_full else WaitReason.CACHE
        if self._cache.awaits_prefix(sequence):
            return WaitReason.PREFIX
        # The budget comes before the slots that bulk work could free, so that none is preempted in vain.
        prefix = self._cache.find_prefix(sequence)
        start = step.first_missing(prefix)
        if len(sequence.tokens) - start > max_prefill or not step.budget.room(sequence, start):
            return WaitReason.BUDGET
        if is_full:
            return WaitReason.SLOTS
        if self._would_break_speed_floor(sequence):
            return WaitReason.FLOOR
        if lacks_state or not self._fits_in_cache(sequence, prefix):
            return WaitReason.CACHE
        return None

    def _would_break_speed_floor(self, sequence: Sequence) -> bool:
        if not self._limits.min_tokens_per_s or sequence.tier is Tier.BULK:
            return False
        lengths = [len(each.tokens) for each in (sequence, *self.running) if not self._bulk.yields(each)]
        one_token_each = Work(tokens=len(lengths), attention_pairs=sum(lengths), logit_rows=len(lengths))
        return len(lengths) > 1 and self._cost.predict(*one_token_each) * self._limits.min_tokens_per_s > 1

    def _fits_in_cache(self, sequence: Sequence, prefix: Allocation) -> bool:
        cache = self._cache
        worst_case = sum(cache.most_pages(each.prompt_length + each.max_tokens) for each in (sequence, *self.running))
        if worst_case <= cache.pool.count:
            return True
        if self._forecast is None:
            self._forecast = Forecast(cache, self.output_lengths, self.running)
        return self._forecast.fits(sequence, prefix)
