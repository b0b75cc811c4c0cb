"""The token scheduler: which sequences run, and how many of their tokens go into each step."""

import math
from collections import Counter
from dataclasses import dataclass

from adaptive_batching.cost import SHARED_GAP, CostModel
from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.forecast import Forecast, Lengths
from adaptive_batching.tokens.sequence import Caller, Sequence
from adaptive_batching.tokens.step import MIN_CHUNK, Chunk, Limits, Step, amounts
from adaptive_batching.tokens.waiting import Hold, Waiting

MAX_OVERTAKEN = 16  # smaller sequences that may pass one which waits for cache, before the cache is saved up for it
STEPS_TO_REGROW = 1000
BULK_SHARE = 1 / 16  # of the live tokens: what bulk work gets even when nothing is left


@dataclass
class Totals:
    """Counted since the start. All but `preemptions` are tokens."""

    prompt: int = 0  # cached or computed
    cached: int = 0
    computed: int = 0
    recomputed: int = 0
    preemptions: int = 0


class Scheduler:
    """Call `schedule`, run the chunks, then `commit` or `rewind` them. Append new tokens to their sequences."""

    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self.limits, self.pool = limits, pool
        self.waiting = Waiting(limits)
        self.running: dict[Sequence, None] = {}  # oldest first
        self.preempted: list[Sequence] = []  # by the latest `schedule`
        self.step_tokens = limits.step_tokens
        self.cost = CostModel(3)
        self.totals = Totals()
        self._lengths = Lengths()
        self._forecast: Forecast | None = None
        self._suspects: list[Sequence] = []
        self._owed_to_bulk = 0.0
        self._promoted: Sequence | None = None  # the bulk sequence that runs as if it were live
        self._saving_for: Sequence | None = None  # bulk work whose turn it is, and which lacks cache
        self._short_first = False
        self._steps_since_cut = 0

    def add(self, sequence: Sequence, now: float) -> Sequence | None:
        """Queue it. If that overfills the queue, the sequence to turn away, and `remove`, is returned."""
        if self.pool.needed(len(sequence.tokens) + max(0, sequence.most - 1)) > self.pool.count:
            raise ValueError("the sequence could never fit in the cache")
        return self.waiting.add(sequence, now, len(self.running))

    def remove(self, sequence: Sequence, *, completed: bool = False, failed: bool = False) -> None:
        """Free all that it holds. The blocks of one that failed are not offered to others."""
        if completed:
            self._lengths.record(sequence)
        self.running.pop(sequence, None)
        self.waiting.remove(sequence)
        self.pool.release(sequence, keep=not failed)

    def pause(self, sequence: Sequence) -> None:
        """Stop a running sequence until `waiting.resume`. What it computed stays cached while there is room."""
        del self.running[sequence]
        self.pool.release(sequence)
        self.waiting.pause(sequence)

    def schedule(self, now: float, shared_seconds: float = 0) -> list[Chunk]:
        """`shared_seconds` is how long other work had the device since the last step. This one is shorter for it."""
        self.preempted, self._forecast, self._saving_for = [], None, None
        self.waiting.release(now)
        self._grow()
        self._suspects = [each for each in self._suspects if each in self.running]
        gap = self._target_gap()
        step = Step(self.step_tokens, gap - min(shared_seconds, SHARED_GAP * gap), self.cost)
        if self._suspects:
            self._read(step, self._suspects.pop(0))
            return step.chunks
        self._promote()
        first = [each for each in self.running if not self._yields(each) and each.pending]
        streams = [each for each in first if each.generated and each.pending <= MIN_CHUNK]
        readers = [each for each in first if not each.generated or each.pending > MIN_CHUNK]
        for later, sequence in zip(range(len(streams) - 1, -1, -1), streams, strict=True):
            count = min(sequence.pending, max(1, step.tokens_left - later - MIN_CHUNK))
            step.add(self._claim(sequence, count), streaming=True)
        if self._owed_to_bulk >= MIN_CHUNK and self._promoted is None:
            self._promoted = self._admit_one(step, bulk=True)
            if self._promoted is None and self.waiting.holds[True] is Hold.CACHE:
                self._saving_for = next(iter(self.waiting.candidates(bulk=True)), None)
        # Every other step goes to short prompts, so that a long one does not keep them all waiting.
        self._short_first = bool(readers) and not self._short_first
        if self._short_first:
            readers.sort(key=lambda each: each.pending)
            while self._admit_one(step, bulk=False, longest=readers[0].pending // 2):
                pass
        for sequence in readers:
            self._read(step, sequence)
        while self._admit_one(step, bulk=False):
            pass
        step.drop_minimum()
        for sequence in [each for each in self.running if self._yields(each)]:
            self._read(step, sequence)
        if self.waiting.candidates(bulk=False):
            self.waiting.holds[True] = Hold.LIVE
        else:
            while self._admit_one(step, bulk=True):
                pass
        return step.chunks

    def commit(self, chunks: list[Chunk], seconds: float) -> None:
        """The chunks were computed, in this much time."""
        self.cost.observe(seconds, *amounts(chunks))
        self._steps_since_cut += 1
        if self._steps_since_cut % STEPS_TO_REGROW == 0:
            self.step_tokens = min(self.limits.step_tokens, 2 * self.step_tokens)
        used: Counter[tuple[bool, Caller]] = Counter()
        for chunk in chunks:
            sequence = chunk.sequence
            used[sequence.bulk, sequence.caller] += chunk.stop - chunk.start
            cached = max(0, min(chunk.start, sequence.prompt_length) - sequence.reached)
            sequence.cached += cached
            self.totals.cached += cached
            self.totals.prompt += max(0, min(chunk.stop, sequence.prompt_length) - sequence.reached)
            self.totals.computed += chunk.stop - chunk.start
            self.totals.recomputed += max(0, min(chunk.stop, sequence.reached) - chunk.start)
            sequence.reached = max(sequence.reached, chunk.stop)
        for (bulk, caller), tokens in used.items():
            self.waiting.queues[bulk].charge(caller, tokens)
            self._owed_to_bulk += -tokens if bulk else tokens * BULK_SHARE

    def rewind(self, chunks: list[Chunk]) -> None:
        """The chunks failed, and are still to be computed."""
        for chunk in chunks:
            self.pool.unfill(chunk.sequence, chunk.start, chunk.stop)
            chunk.sequence.computed = chunk.start
        for sequence in self.running:
            sequence.computed = min(sequence.computed, self.pool.ready(sequence.blocks))

    def isolate(self, chunks: list[Chunk]) -> None:
        """Give each of these sequences a step to itself, which shows the one at fault."""
        self._suspects = [chunk.sequence for chunk in chunks]

    def shrink(self, chunks: list[Chunk]) -> bool:
        """Keep steps to half of this one for a while. False if it was as small as a step can be."""
        tokens, least = int(amounts(chunks)[0]), self.limits.max_running + MIN_CHUNK
        if tokens > least:
            self.step_tokens, self._steps_since_cut = max(least, tokens // 2), 0
        return tokens > least

    def _yields(self, sequence: Sequence) -> bool:
        return sequence.bulk and sequence is not self._promoted

    def _target_gap(self) -> float:
        if not any(each.generated and not each.bulk for each in self.running):
            return math.inf
        return min(
            self.limits.target_gap, 1 / self.limits.min_tokens_per_s if self.limits.min_tokens_per_s else math.inf
        )

    def _promote(self) -> None:
        bulk = [each for each in self.running if each.bulk]
        competing = (bulk or self.waiting.candidates(True)) and (
            len(bulk) < len(self.running) or self.waiting.candidates(False)
        )
        self._owed_to_bulk = min(max(self._owed_to_bulk, -64 * MIN_CHUNK), 4 * MIN_CHUNK) if competing else 0
        if self._promoted not in self.running:
            self._promoted = bulk[0] if bulk and self._owed_to_bulk >= MIN_CHUNK else None

    def _grow(self) -> None:
        """Blocks for the tokens appended since the last step. Preemption is the last resort: bulk, then the newest."""
        for sequence in list(self.running):
            while sequence in self.running and not self.pool.extend(sequence):
                self._preempt(max(reversed(self.running), key=self._yields))

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pool.release(sequence)
        self.waiting.preempted[sequence.bulk].insert(0, sequence)
        self.preempted.append(sequence)
        self.totals.preemptions += 1
        self._forecast = None

    def _read(self, step: Step, sequence: Sequence) -> None:
        if not sequence.scoring:
            sequence.computed = min(self.pool.ready(sequence.blocks, sequence.computed), len(sequence.tokens) - 1)
        if count := step.room(sequence, sequence.computed):
            step.add(self._claim(sequence, count))

    def _claim(self, sequence: Sequence, count: int) -> Chunk:
        """Blocks count as filled at once, since a step stores all its keys and values before it attends."""
        chunk = Chunk(sequence, sequence.computed, sequence.computed + count)
        self.pool.fill(sequence, chunk.start, chunk.stop)
        sequence.computed = chunk.stop
        return chunk

    def _admit_one(self, step: Step, bulk: bool, longest: float = math.inf) -> Sequence | None:
        """Start the first candidate that nothing holds. Otherwise, note what holds the one whose turn it is."""
        candidates, short_of_cache = self.waiting.candidates(bulk), None if bulk else self._saving_for
        if short_of_cache and short_of_cache.overtaken >= MAX_OVERTAKEN:
            self.waiting.holds[bulk] = Hold.CACHE
            return None
        for sequence in candidates:
            hold = self._hold(step, sequence, longest)
            while hold in (Hold.SLOTS, Hold.CACHE) and not bulk and (spare := [*filter(self._yields, self.running)]):
                self._preempt(spare[-1])
                hold = self._hold(step, sequence, longest)
            if hold is None:
                if short_of_cache:
                    short_of_cache.overtaken += 1
                self.waiting.take(sequence)
                self.pool.share(sequence, self.pool.find(sequence))
                self.pool.extend(sequence)
                self.running[sequence], self._forecast = None, None
                self._read(step, sequence)
                return sequence
            if sequence is candidates[0]:
                self.waiting.holds[bulk] = hold
            if hold is Hold.CACHE and sequence.overtaken < MAX_OVERTAKEN:
                short_of_cache = short_of_cache or sequence
            elif hold is not Hold.BUDGET or longest == math.inf:
                break
        return None

    def _hold(self, step: Step, sequence: Sequence, longest: float) -> Hold | None:
        pool, limits = self.pool, self.limits
        full = len(self.running) >= limits.max_running
        if full and (sequence.bulk or not any(map(self._yields, self.running))):
            return Hold.SLOTS
        found = pool.find(sequence)
        start = pool.ready(found)
        if len(sequence.tokens) - start > longest or not step.room(sequence, start):
            return Hold.BUDGET
        if full:
            return Hold.SLOTS
        if limits.min_tokens_per_s and not sequence.bulk:
            lengths = [len(each.tokens) for each in (sequence, *self.running) if not self._yields(each)]
            gap = self.cost.predict(len(lengths), sum(lengths), len(lengths))
            if len(lengths) > 1 and gap * limits.min_tokens_per_s > 1:
                return Hold.FLOOR
        longest_cases = (len(each.tokens) + each.most - each.generated for each in (sequence, *self.running))
        if sum(map(pool.needed, longest_cases)) <= pool.count:
            return None
        self._forecast = self._forecast or Forecast(pool, self._lengths, self.running)
        borrowed = sum(pool.references[block] > 0 for block in found)
        return None if self._forecast.fits(sequence, borrowed) else Hold.CACHE
