"""Drafts by a network, a token at a time: what a draft model and a draft head share."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.drafts import Offer
from adaptive_batching.tokens.plan import attention_pairs
from adaptive_batching.tokens.sequence import Sequence
from bentobelt.engine.images import PromptImages
from bentobelt.engine.speculation.chances import Chances
from bentobelt.engine.speculation.drafts import Draft, Source
from bentobelt.kernels import transfers
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Forward
from bentobelt.loading.loader import LoadedModel

MAX_DEPTH = 8
ANY_TOKEN = (Source.DRAFTER, "any")  # the kind of a guess that is yet to be made
CONFIDENCES = (0.0, 0.2, 0.35, 0.5, 0.7, 0.9)  # a guess is of the kind of the highest of these that it reaches
PAYBACK_STEPS = 32  # within which reading a sequence's earlier tokens must pay off


class Order(NamedTuple):
    """For a draft of up to `depth` tokens, which `blocks` have room for."""

    sequence: Sequence
    blocks: tuple[int, ...]
    depth: int
    chances: Chances
    images: PromptImages | None


class Drafter(ABC):
    """Its cache has the same blocks as the main model's. It is made while all of those are free."""

    FIRST_BELIEF: float  # in a guess

    def __init__(self, model: LoadedModel, forward: Forward, vocabulary: int, clock: Callable[[], float]) -> None:
        self._model = model
        self._run = forward
        self._vocabulary = vocabulary
        self._clock = clock
        self._cost = CostModel(2)  # of tokens, and of pairs of a query and a key
        self._guesses: dict[int, list[int]] = {}  # in this step, by sequence id

    def offer(self, sequence: Sequence, chances: Chances, sharing: int) -> Offer | None:
        """`sharing` sequences would share each of its steps."""
        length = len(sequence.tokens)
        if length + MAX_DEPTH > self._model.capacity.context:
            return None
        read = self._read_of(sequence)
        token_rate, pair_rate = self._cost.rates
        catching_up = token_rate * (length - read) + pair_rate * attention_pairs(read, length)
        steps_left = max(1, min(PAYBACK_STEPS, sequence.max_tokens - sequence.generated))
        seconds = self._cost.fixed / sharing + token_rate + pair_rate * length + catching_up / steps_left
        chance = chances.of(ANY_TOKEN, self.FIRST_BELIEF)
        return Offer([chance**depth for depth in range(1, MAX_DEPTH + 1)], seconds)

    @torch.inference_mode()
    def drafts(self, orders: list[Order], min_chance: float) -> dict[int, Draft]:
        """By sequence id. A draft ends once its next token is not expected to have `min_chance`."""
        orders = self._ready(orders)
        drafts = {order.sequence.id: Draft(Source.DRAFTER) for order in orders}
        while orders:
            spans = [self._next_span(order, drafts[order.sequence.id]) for order in orders]
            for order, confidence, token in zip(orders, *self._likeliest(spans), strict=True):
                reached = CONFIDENCES[bisect.bisect_right(CONFIDENCES, confidence) - 1]
                kind = (Source.DRAFTER, reached)
                drafts[order.sequence.id].add(token, kind, order.chances.of(kind, belief=(1 + 3 * reached) / 4))
            orders = [order for order in orders if self._goes_on(order, drafts[order.sequence.id], min_chance)]
        self._guesses = {sequence_id: list(draft.tokens) for sequence_id, draft in drafts.items()}
        return drafts

    def settle(self, sequence: Sequence, gained: list[int], chances: Chances) -> None:
        """The sequence has gained these tokens."""
        guesses = self._guesses.pop(sequence.id, None)
        if guesses is None:
            chances.skip(ANY_TOKEN)
            return
        confirmed = len(sequence.tokens) - len(gained)
        for guess, actual in zip(guesses, gained, strict=False):
            chances.record(ANY_TOKEN, guess == actual)
            if guess != actual:
                break
            confirmed += 1
        self._confirm(sequence, confirmed)

    def forget(self, sequence_id: int) -> None:
        self._guesses.pop(sequence_id, None)

    @abstractmethod
    def _read_of(self, sequence: Sequence) -> int:
        """How many of its tokens are in the cache."""

    @abstractmethod
    def _ready(self, orders: list[Order]) -> list[Order]:
        """Those that it can draft for in this step."""

    @abstractmethod
    def _next_span(self, order: Order, draft: Draft) -> Span:
        """Whose one row of logits gives the draft's next token."""

    @abstractmethod
    def _confirm(self, sequence: Sequence, confirmed: int) -> None:
        """What it has read from this position on was wrong."""

    @torch.inference_mode()
    def _warm_up(self, span_count: int, length: int) -> None:
        """One token, and then so many spans of this length. Two shapes tell a fixed cost from a token's."""
        blocks = list(range(math.ceil(length / self._model.decoder.block_size)))
        lone = [Span(-1, [0], 0, [blocks], logit_count=1)]
        self._likeliest(lone)
        self._cost.reset()  # it paid for what is done only once
        self._likeliest(lone)
        self._likeliest([Span(-1, [0] * length, 0, [blocks], logit_count=1)] * span_count)

    def _likeliest(self, spans: list[Span]) -> tuple[list[float], list[int]]:
        """For each row of logits, the highest probability and its token."""
        started = self._clock()
        best = transfers.to_host(self._model.sampler.likeliest(self._run(spans)[:, : self._vocabulary], 1))
        transfers.Fence(self._model.device, self._clock).wait()
        tokens = sum(len(span.tokens) for span in spans)
        pairs = sum(attention_pairs(span.start, span.start + len(span.tokens)) for span in spans)
        self._cost.observe(self._clock() - started, tokens, pairs)
        return (-best[:, 0]).exp().nan_to_num(0).tolist(), best[:, 2].long().tolist()

    def _goes_on(self, order: Order, draft: Draft, min_chance: float) -> bool:
        expected = draft.last_chance * order.chances.of(ANY_TOKEN, self.FIRST_BELIEF)
        return len(draft.tokens) < order.depth and expected > min_chance
