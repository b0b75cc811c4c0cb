"""How many draft tokens each sequence gets in a step."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adaptive_batching.tokens.plan import Plan, Work
from adaptive_batching.tokens.roofline import Roofline

MAX_DRAFT = 32  # tokens, for one sequence
MAX_DRAFTS = 256  # for a whole step. Each gets logits, a whole vocabulary of them
MARKUP = 1.2  # a draft token's logits and sampling make it dearer than the average token
MIN_CHANCE = 0.02  # even where a token seems free, since the costs are not known any better


class Offer(NamedTuple):
    """A draft on offer. `chances[i]` is the chance that its token i is accepted, along with all before it."""

    chances: Sequence[float]
    seconds_each: float = 0.0  # to make a token, if they are yet to be made


class DraftPrices:
    """A draft token makes the step longer for all of its sequences, and may give one of them a token more.

    It is taken if that raises the product of their speeds. So none is sped up by less than it costs the others, and
    the more sequences there are, the likelier a token must be.
    """

    def __init__(self, plan: Plan, roofline: Roofline) -> None:
        self._chunks = {chunk.sequence_id: chunk for chunk in plan.chunks}
        self._roofline = roofline
        self._work = plan.work
        self._seconds = roofline.seconds(self._work)

    def break_even(self, seconds_each: float) -> float:
        """No token that is less likely than this is worth its place."""
        mean_position = self._work.attention_pairs / self._work.tokens
        price = self._price(self._work, _with_token(self._work, mean_position)) + seconds_each
        return max(MIN_CHANCE, self._work.tokens * price / self._seconds)

    def counts(self, offers: Mapping[int, Offer], max_tokens: int, max_seconds: float = math.inf) -> dict[int, int]:
        """By sequence id, for those that get any. The best bargain is taken first."""
        counts: dict[int, int] = {}
        expected = dict.fromkeys(offers, self._work.tokens / len(self._chunks))  # tokens a step; grammars add some
        work = self._work
        seconds = self._seconds
        bargains = [(-offer.chances[0], sequence_id) for sequence_id, offer in offers.items() if offer.chances]
        heapq.heapify(bargains)
        tokens_left = min(max_tokens, MAX_DRAFTS)
        while bargains and tokens_left > 0:
            _, sequence_id = heapq.heappop(bargains)
            offer = offers[sequence_id]
            count = counts.get(sequence_id, 0)
            more_work = _with_token(work, position=self._chunks[sequence_id].stop + count)
            price = self._price(work, more_work) + offer.seconds_each
            gain = math.log1p(offer.chances[count] / expected[sequence_id])
            loss = len(self._chunks) * math.log1p(price / seconds)
            if gain <= max(loss, MIN_CHANCE) or seconds + price > max_seconds:
                continue
            work = more_work
            seconds += price
            tokens_left -= 1
            expected[sequence_id] += offer.chances[count]
            counts[sequence_id] = count + 1
            if count + 1 < len(offer.chances):
                heapq.heappush(bargains, (-offer.chances[count + 1] / expected[sequence_id], sequence_id))
        return counts

    def _price(self, work: Work, more_work: Work) -> float:
        return MARKUP * (self._roofline.seconds(more_work) - self._roofline.seconds(work))


def _with_token(work: Work, position: float) -> Work:
    return Work(work.tokens + 1, work.attention_pairs + position + 1, work.logit_rows + 1)
