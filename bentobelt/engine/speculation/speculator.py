"""Finding drafts for a step, and learning from how they did."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from adaptive_batching.tokens.drafts import Offer
from adaptive_batching.tokens.plan import Chunk, Plan
from adaptive_batching.tokens.scheduler import Scheduler
from bentobelt.decoding.sampling import GREEDY_BELOW
from bentobelt.engine.request_state import RequestState
from bentobelt.engine.speculation.chances import Chances, engine_tallies
from bentobelt.engine.speculation.drafter import Drafter, Order
from bentobelt.engine.speculation.drafts import Draft, Source
from bentobelt.engine.speculation.suffixes import EarlierOutputs, SuffixDrafter

MAX_BREAK_EVEN = 0.9  # beyond this, too few drafts would pay to make up for the search
MAX_DRAFTING = 64  # sequences in a step, the oldest first
PROMISING = 0.25  # tokens more for each sequence

States = Mapping[int, RequestState]  # by sequence id


@dataclass
class _Guessing:
    """What is kept for one sequence."""

    chances: Chances
    suffixes: SuffixDrafter
    candidates: list[Draft] = field(default_factory=list)  # in this step

    def best(self) -> Draft | None:
        """A prediction gets the credit if it agrees."""
        best = max(self.candidates, key=lambda draft: draft.first_chance, default=None)
        for draft in self.candidates:
            if best and draft.source is Source.PREDICTION and draft.tokens[:2] == best.tokens[:2]:
                return draft
        return best


class Speculator:
    """It only makes offers. The scheduler decides how much of each is checked."""

    def __init__(self, drafter: Drafter | None = None) -> None:
        self.is_promising = False  # the next step's drafts are likely to be worth more than its overlap with this one
        self._drafter = drafter
        self._earlier_outputs = EarlierOutputs()
        self._tallies = {is_greedy: engine_tallies() for is_greedy in (False, True)}
        self._guessing: dict[int, _Guessing] = {}  # by sequence id
        self._offered: dict[int, Draft] = {}  # in this step

    def match_suffixes(self, plan: Plan, scheduler: Scheduler, states: States) -> list[RequestState]:
        """Returns those that were looked at. What is found is learned from, even if none of it is checked."""
        for guessing in self._guessing.values():
            guessing.candidates = []
        self._offered = {}
        self.is_promising = False
        break_even = scheduler.break_even(plan)
        if break_even > MAX_BREAK_EVEN:
            return []
        drafting = [states[chunk.sequence_id] for chunk in plan.chunks[:MAX_DRAFTING]]
        drafting = [state for state in drafting if not state.request.beams]
        later_tokens = 0.0  # expected of these matches, after this step's
        for state in drafting:
            self._match_suffix(state, break_even)
            if best := self._guessing[state.sequence.id].best():
                later_tokens += sum(best.chances[1:])
        model_may_pay = self._drafter is not None and break_even < PROMISING
        self.is_promising = model_may_pay or later_tokens > PROMISING * len(plan.chunks)
        return drafting

    def add_drafts(self, plan: Plan, scheduler: Scheduler, states: States) -> Plan:
        drafting = self.match_suffixes(plan, scheduler, states)
        if not drafting:
            return plan
        if self._drafter:
            self._ask_drafter(self._drafter, plan, scheduler, drafting)
        for state in drafting:
            if best := self._guessing[state.sequence.id].best():
                self._offered[state.sequence.id] = best
        counts = scheduler.draft_counts(plan, {each: Offer(draft.chances) for each, draft in self._offered.items()})
        return scheduler.with_drafts(plan, {each: self._offered[each].tokens[:count] for each, count in counts.items()})

    def learn(self, plan: Plan, new_tokens: Mapping[int, list[int]], states: States) -> None:
        """Once the plan is committed."""
        for chunk in plan.chunks:
            if chunk.sequence_id in self._guessing and chunk.sequence_id in new_tokens:
                self._settle(chunk, new_tokens[chunk.sequence_id], states[chunk.sequence_id])

    def remember(self, finished: RequestState) -> None:
        sequence = finished.sequence
        self._earlier_outputs.add(sequence.salt, sequence.tokens, sequence.prompt_length)

    def forget(self, sequence_id: int) -> None:
        self._guessing.pop(sequence_id, None)
        if self._drafter:
            self._drafter.forget(sequence_id)

    def _match_suffix(self, state: RequestState, break_even: float) -> None:
        sequence = state.sequence
        if sequence.id not in self._guessing:
            self._guessing[sequence.id] = self._start_guessing(state)
        guessing = self._guessing[sequence.id]
        earlier = self._earlier_outputs.under(sequence.salt)
        for draft in guessing.suffixes.drafts(sequence.tokens, earlier, break_even):
            self._put_forward(draft, state)

    def _start_guessing(self, state: RequestState) -> _Guessing:
        request = state.request
        chances = Chances(self._tallies[request.sampling.temperature < GREEDY_BELOW])
        prompt = state.sequence.tokens[: state.sequence.prompt_length]
        return _Guessing(chances, SuffixDrafter(prompt, request.prediction, chances))

    def _put_forward(self, draft: Draft, state: RequestState) -> None:
        draft.cut(len(state.checkable(draft.tokens)))
        if draft.tokens:
            self._guessing[state.sequence.id].candidates.append(draft)

    def _ask_drafter(self, model: Drafter, plan: Plan, scheduler: Scheduler, drafting: list[RequestState]) -> None:
        """For those that it is expected to serve better than their matches, and by more than it costs."""
        offers = {}
        for state in drafting:
            guessing = self._guessing[state.sequence.id]
            offer = model.offer(state.sequence, guessing.chances, sharing=len(drafting))
            matched = max((draft.first_chance for draft in guessing.candidates), default=0)
            if offer and offer.chances[0] > matched:
                offers[state.sequence.id] = offer
        counts = scheduler.draft_counts(plan, offers)
        ordering = [state for state in drafting if counts.get(state.sequence.id)]
        if not ordering:
            return
        orders = []
        for state in ordering:
            sequence = state.sequence
            (blocks,) = scheduler.cache.page_tables(sequence, 0)  # beside a drafter, no window is freed
            chances = self._guessing[sequence.id].chances
            orders.append(Order(sequence, blocks, counts[sequence.id], chances, state.request.images))
        seconds_each = min(offer.seconds_each for offer in offers.values())
        drafts = model.drafts(orders, scheduler.break_even(plan, seconds_each))
        for state in ordering:
            if draft := drafts.get(state.sequence.id):
                self._put_forward(draft, state)

    def _settle(self, chunk: Chunk, gained: list[int], state: RequestState) -> None:
        guessing = self._guessing[chunk.sequence_id]
        for draft in guessing.candidates:
            hits = draft.settle(gained, guessing.chances)
            if draft.source is Source.PREDICTION and draft is self._offered.get(chunk.sequence_id):
                accepted = min(hits, len(chunk.drafts))
                state.count_predicted(accepted, rejected=len(chunk.drafts) - accepted)
        if self._drafter:
            self._drafter.settle(state.sequence, gained, guessing.chances)
