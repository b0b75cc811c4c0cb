"""The token scheduler: which sequences run, and how many of their tokens go into each step."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Mapping

from adaptive_batching.cost import SHARED_GAP, CostModel
from adaptive_batching.tokens.admission import Admission
from adaptive_batching.tokens.budget import StepBudget
from adaptive_batching.tokens.builder import StepBuilder
from adaptive_batching.tokens.bulk import BulkShare
from adaptive_batching.tokens.cache.manager import CacheManager
from adaptive_batching.tokens.drafts import DraftPrices, Offer
from adaptive_batching.tokens.images import EncodedImages
from adaptive_batching.tokens.limits import MIN_CHUNK, Limits
from adaptive_batching.tokens.plan import Chunk, Encoding, ImageKey, Plan, Work
from adaptive_batching.tokens.roofline import Roofline, Sparsity
from adaptive_batching.tokens.sequence import PENDING, Caller, Sequence, Tier
from adaptive_batching.tokens.stats import SchedulerStats, Totals
from adaptive_batching.tokens.waiting import Waiting, WaitReason

STEPS_TO_REGROW = 1000  # after running out of memory
SECONDS_TO_REFIT = 1  # a fit of the roofline takes a few milliseconds


class Scheduler:
    """Call `schedule`, add any drafts to its plan, execute that, then `commit` it. A plan that failed is dropped.

    `schedule` decides who holds slots and blocks. Only `commit` says that anything was computed, or adds a token.
    To make the next plan while one still runs, call `run_ahead` first, and have the next one `amended` after `commit`.
    """

    def __init__(
        self, limits: Limits, cache: CacheManager, sparsity: Sparsity | None = None, image_tokens: int = 0
    ) -> None:
        """`image_tokens` is for how many tokens the features of images are kept."""
        self.limits = limits
        self.cache = cache
        self.waiting = Waiting(limits)
        self.step_tokens = limits.step_tokens
        self.cost = CostModel(len(Work._fields))
        self.images = EncodedImages(image_tokens)
        self.totals = Totals()
        self.is_isolating = False  # the latest plan is for one suspect, and may have no drafts
        self._sequences: dict[int, Sequence] = {}
        self._bulk = BulkShare()
        self._admission = Admission(limits, cache, self.waiting, self._bulk, self.cost)
        self._running_ahead_of: Plan | None = None
        self._suspect_ids: list[int] = []
        self._short_prompts_first = False
        self._steps_since_cut = 0
        self._sparsity = sparsity
        self._roofline: Roofline | None = None
        self._seconds_since_fit = 0.0  # of steps

    @property
    def running(self) -> Collection[Sequence]:
        """Oldest first."""
        return self._admission.running

    def add(self, sequence: Sequence, now: float) -> Sequence | None:
        """Queue it. If that overfills the queue, the sequence to turn away, and `remove`, is returned."""
        stored_tokens = sequence.prompt_length + max(0, sequence.max_tokens - 1)  # the last is never computed
        if self.cache.most_pages(stored_tokens) > self.cache.pool.count:
            raise ValueError("the sequence could never fit in the cache")
        if self._least_step(sequence) > self.limits.step_tokens:
            raise ValueError("an image of the sequence could never fit in a step")
        self.step_tokens = max(self.step_tokens, self._least_step(sequence))
        self._sequences[sequence.id] = sequence
        self.cache.add(sequence)
        return self.waiting.add(sequence, now, len(self.running))

    def fork(self, parent: Sequence, child: Sequence) -> tuple[int, int] | None:
        """The child has its parent's tokens and more, and takes no turn. Returns any page to copy, and where to."""
        self._sequences[child.id] = child
        child.cached_tokens = parent.cached_tokens
        child.furthest_computed = parent.furthest_computed
        self.waiting.join(child)
        return self._admission.fork(parent, child)

    def remove(self, sequence: Sequence, *, keep_cached: bool = True) -> None:
        """Free all that it holds. The blocks of one that failed should not be kept for others."""
        del self._sequences[sequence.id]
        self.waiting.remove(sequence)
        self._admission.stop(sequence, keep_cached)
        self._admission.forget(sequence)
        self.cache.forget(sequence, keep_cached)

    def finish(self, sequence: Sequence) -> None:
        """Remove one that has run to its end, and learn from its length."""
        self._admission.output_lengths.record(sequence)
        self.remove(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Stop a running sequence until `resume`. What it computed stays cached while there is room."""
        self._admission.stop(sequence)
        self.waiting.pause(sequence)

    def resume(self, sequence: Sequence) -> None:
        self.waiting.resume(sequence)

    def stats(self) -> SchedulerStats:
        cache_use = 1 - self.cache.pool.free / self.cache.pool.count
        return SchedulerStats(len(self.running), self.waiting.reasons(), cache_use, copy.copy(self.totals))

    def seconds_until_work(self, now: float) -> float:
        """Unless a sequence is added or resumed first."""
        return 0 if self.running else self.waiting.seconds_until_ready(now)

    def schedule(self, now: float, shared_seconds: float = 0, max_seconds: float = math.inf) -> Plan:
        """`shared_seconds` is how long other work had the device since the last step. This one is shorter for it.

        `max_seconds` is what the streams of other models can spare for it.
        """
        self.waiting.flush_if_due(now)
        self._admission.begin_step()
        with_images = [(each, self.cache.allocations[each].computed) for each in self.running if each.images]
        dropped = self.images.drop_unneeded(with_images)
        step = StepBuilder(self.cache, self._budget(shared_seconds, max_seconds), self.images)
        suspect = self._next_suspect()
        self.is_isolating = suspect is not None
        if suspect:
            step.add_prefills([suspect])
            return self._plan(step, dropped)

        self._bulk.review(self.running, self.waiting)
        decodes, prefills = self._decodes_and_prefills()
        step.add_decodes(decodes)
        if self._bulk.needs_a_sequence:
            self._admission.admit_owed_bulk(step)
        self._continue_prefills(step, prefills)
        self._admission.admit(step, Tier.LIVE)
        self._give_the_rest_to_bulk(step)
        return self._plan(step, dropped)

    def commit_encoding(self, encoding: Encoding, seconds: float) -> None:
        self.images.advance(encoding, self._sequences[encoding.sequence_id].images[encoding.image], seconds)

    def break_even(self, plan: Plan, seconds_each: float = 0) -> float:
        """The chance that a draft token needs, to be worth a place in this step. From 1 on, none is.

        While there are prompts to read, any time that a draft would take is better spent on those.
        """
        sequences = [self._sequences[chunk.sequence_id] for chunk in plan.chunks]
        only_decodes = all(chunk.samples for chunk in plan.chunks) and all(each.generated for each in sequences)
        if not only_decodes or plan.encodings or self.is_isolating or self.cost.shapes < 2:
            return math.inf
        return self._prices(plan).break_even(seconds_each)

    def draft_counts(self, plan: Plan, offers: Mapping[int, Offer]) -> dict[int, int]:
        """How many tokens of each offer to check, by sequence id. Blocks are found for them."""
        has_live = any(self._sequences[chunk.sequence_id].tier is Tier.LIVE for chunk in plan.chunks)
        usable = {}
        for sequence_id, offer in offers.items():
            sequence = self._sequences[sequence_id]
            if sequence.tier is Tier.LIVE or not has_live:
                room = max(0, sequence.max_tokens - sequence.generated - 1)
                usable[sequence_id] = offer._replace(chances=offer.chances[:room])
        max_tokens = self.step_tokens - int(plan.work.tokens)
        floor = self.limits.min_tokens_per_s
        counts = self._prices(plan).counts(usable, max_tokens, 1 / floor if floor else math.inf)
        return {each: self.cache.borrow(self._sequences[each], count) for each, count in counts.items()}

    def with_drafts(self, plan: Plan, drafts: Mapping[int, list[int]]) -> Plan:
        """Each is by sequence id, and no longer than `draft_counts` allowed."""
        chunks = []
        for chunk in plan.chunks:
            if chunk.sequence_id in drafts:
                tables = self.cache.page_tables(self._sequences[chunk.sequence_id], chunk.start)
                chunk = chunk.with_drafts(drafts[chunk.sequence_id], tables)
            chunks.append(chunk)
        return Plan(self._with_states(chunks), plan.preempted_ids)

    def run_ahead(self, plan: Plan) -> None:
        """Count a plan as computed, once it can no longer fail. It has no drafts. Its new tokens are PENDING."""
        self._advance(plan, {chunk.sequence_id: [PENDING] for chunk in plan.chunks if chunk.samples})
        self._running_ahead_of = plan

    def commit(self, plan: Plan, new_tokens: Mapping[int, list[int]], seconds: float) -> None:
        """The plan was executed in this much time, and gave these tokens to the sequences with these ids."""
        self.cost.observe(seconds, *plan.work)
        self._seconds_since_fit += seconds
        self._regrow_steps()
        if plan is not self._running_ahead_of:
            self._advance(plan, new_tokens)
            return
        self._running_ahead_of = None
        for sequence_id, tokens in new_tokens.items():
            self._sequences[sequence_id].tokens[-1:] = tokens

    def amended(self, plan: Plan) -> Plan:
        """A plan that was made while tokens were pending. A sequence may since have ended, or gained more than one."""
        chunks = []
        for chunk in plan.chunks:
            if sequence := self._sequences.get(chunk.sequence_id):
                is_overtaken = chunk.samples and chunk.stop < len(sequence.tokens)
                chunks.append(chunk._replace(samples=False) if is_overtaken else chunk)
        return Plan(tuple(chunks), plan.preempted_ids)

    def isolate(self, failed: Plan) -> None:
        """Give each of its sequences a step to itself, which shows the one at fault."""
        self._suspect_ids = [chunk.sequence_id for chunk in failed.chunks]

    def shrink(self, failed: Plan) -> bool:
        """Keep steps to half of this one for a while. False if it was as small as a step can be."""
        tokens = int(failed.work.tokens)
        smallest = max([self.limits.max_running + MIN_CHUNK, *map(self._least_step, self._sequences.values())])
        if tokens <= smallest:
            return False
        self.step_tokens = max(smallest, tokens // 2)
        self._steps_since_cut = 0
        return True

    def _least_step(self, sequence: Sequence) -> int:
        """The tokens that a step must have, for those of its images that cannot be cut."""
        sizes = [image.stop - image.start for image in sequence.images if image.is_indivisible]
        return self.limits.max_running + max(sizes) if sizes else 0

    def _prices(self, plan: Plan) -> DraftPrices:
        if self._roofline is None or self._seconds_since_fit >= SECONDS_TO_REFIT:
            self._roofline = Roofline.fitted(self.cost, self._sparsity)
            self._seconds_since_fit = 0
        return DraftPrices(plan, self._roofline)

    def _budget(self, shared_seconds: float, max_seconds: float) -> StepBudget:
        seconds = math.inf
        if any(sequence.generated and sequence.tier is Tier.LIVE for sequence in self.running):
            gap = self.limits.target_gap
            if self.limits.min_tokens_per_s:
                gap = min(gap, 1 / self.limits.min_tokens_per_s)
            seconds = gap - min(shared_seconds, SHARED_GAP * gap)
        return StepBudget(self.step_tokens, min(seconds, max_seconds), self.cost)

    def _next_suspect(self) -> Sequence | None:
        while self._suspect_ids:
            suspect = self._sequences.get(self._suspect_ids.pop(0))
            if suspect in self.running:
                return suspect
        return None

    def _decodes_and_prefills(self) -> tuple[list[Sequence], list[Sequence]]:
        """Of the running sequences that do not yield. A stream with much to catch up on counts as a prefill."""
        decodes = []
        prefills = []
        for sequence in self.running:
            if self._bulk.yields(sequence) or sequence.awaits_last_token or not self._uncomputed(sequence):
                continue
            if sequence.generated and self._uncomputed(sequence) <= MIN_CHUNK:
                decodes.append(sequence)
            else:
                prefills.append(sequence)
        return decodes, prefills

    def _continue_prefills(self, step: StepBuilder, prefills: list[Sequence]) -> None:
        """Every other step goes to short prompts first, so that a long one does not keep them all waiting."""
        self._short_prompts_first = bool(prefills) and not self._short_prompts_first
        if self._short_prompts_first:
            prefills = sorted(prefills, key=self._uncomputed)
            self._admission.admit(step, Tier.LIVE, max_prefill=self._uncomputed(prefills[0]) // 2)
        step.add_prefills(prefills)

    def _give_the_rest_to_bulk(self, step: StepBuilder) -> None:
        step.budget.end_guarantee()
        step.add_prefills(self._admission.yielding())
        if self.waiting.candidates(Tier.LIVE):
            self.waiting.reasons_by_tier[Tier.BULK] = WaitReason.LIVE
        else:
            self._admission.admit(step, Tier.BULK)

    def _plan(self, step: StepBuilder, dropped: tuple[ImageKey, ...]) -> Plan:
        preempted = self._admission.preempted
        self.totals.preemptions += len(preempted)
        if states := self.cache.states:
            states.plan_saves([(self._sequences[chunk.sequence_id], chunk.start, chunk.stop) for chunk in step.chunks])
        preempted_ids = tuple(sequence.id for sequence in preempted)
        return Plan(self._with_states(step.chunks), preempted_ids, tuple(step.encodings), dropped)

    def _with_states(self, chunks: list[Chunk]) -> tuple[Chunk, ...]:
        states = self.cache.states
        if not states:
            return tuple(chunks)
        return tuple(
            chunk._replace(states=states.slots(self._sequences[chunk.sequence_id], chunk.stop + len(chunk.drafts)))
            for chunk in chunks
        )

    def _uncomputed(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self.cache.allocations[sequence].computed

    def _regrow_steps(self) -> None:
        self._steps_since_cut += 1
        if self._steps_since_cut % STEPS_TO_REGROW == 0:
            self.step_tokens = min(self.limits.step_tokens, 2 * self.step_tokens)

    def _advance(self, plan: Plan, new_tokens: Mapping[int, list[int]]) -> None:
        """Only the drafts that came true count as computed, so no rejected token reaches the prefix cache."""
        self._charge_callers(plan)
        for chunk in plan.chunks:
            sequence = self._sequences[chunk.sequence_id]
            gained = new_tokens.get(sequence.id, [])
            sequence.tokens += gained
            confirmed = chunk
            if chunk.drafts:
                confirmed = chunk.confirmed(gained)
                self.totals.drafted += len(chunk.drafts)
                self.totals.accepted += confirmed.stop - chunk.stop
            self.cache.settle(sequence, confirmed.start, confirmed.stop)
            self._count_progress(sequence, confirmed)

    def _charge_callers(self, plan: Plan) -> None:
        used: Counter[tuple[Tier, Caller]] = Counter()
        for chunk in plan.chunks:
            sequence = self._sequences[chunk.sequence_id]
            used[sequence.tier, sequence.caller] += len(chunk.tokens) + len(chunk.drafts)
        for (tier, caller), tokens in used.items():
            self.waiting.charge(tier, caller, tokens)
            self._bulk.charge(tier, tokens)

    def _count_progress(self, sequence: Sequence, chunk: Chunk) -> None:
        """Prompt tokens between where it had got to and the chunk's start came from the cache."""
        before = sequence.furthest_computed
        stop = chunk.stop
        self.totals.computed += len(chunk.tokens)
        if chunk.start < before:
            self.totals.recomputed += min(stop, before) - chunk.start
        if before < sequence.prompt_length:
            cached = max(0, min(chunk.start, sequence.prompt_length) - before)
            self.totals.cached += cached
            self.totals.prompt += max(0, min(stop, sequence.prompt_length) - before)
            sequence.cached_tokens += cached
        sequence.furthest_computed = max(before, stop)
