"""Drafts by a small model with the same tokenizer."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.drafts import Offer
from adaptive_batching.tokens.plan import attention_pairs
from adaptive_batching.tokens.sequence import Sequence
from bentobelt.engine.speculation.chances import Chances
from bentobelt.engine.speculation.drafts import Draft, Source
from bentobelt.kernels.batch import NO_SLOT, Span, StateSlots
from bentobelt.kernels.transfers import Fence
from bentobelt.loading.loader import LoadedModel

MAX_DEPTH = 8
STATE_SLOTS = 32  # if it has recurrent layers
MIN_SLOTS_EACH = 3  # for a sequence that it drafts for: the state that is kept, and those after two guesses
WARM_UP_TOKENS = 16
ANY_TOKEN = (Source.DRAFT_MODEL, "any")  # the kind of a guess that is yet to be made
FIRST_BELIEF = 0.6
CONFIDENCES = (0.0, 0.2, 0.35, 0.5, 0.7, 0.9)  # a guess is of the kind of the highest of these that it reaches
PAYBACK_STEPS = 32  # within which reading a sequence's earlier tokens must pay off


class Order(NamedTuple):
    """For a draft of up to `depth` tokens, which `blocks` have room for."""

    sequence: Sequence
    blocks: tuple[int, ...]
    depth: int
    chances: Chances


class DraftModel:
    """Its cache has the same blocks as the main model's, so it needs no accounts but how far it has read of each.

    If it has recurrent layers, it keeps the state after each guess, until it is known which of them were right.
    """

    def __init__(self, model: LoadedModel, main: LoadedModel, clock: Callable[[], float]) -> None:
        self._model = model
        self._vocabulary = min(model.vocabulary, main.vocabulary)  # either may be padded
        self._clock = clock
        self._cost = CostModel(2)  # of tokens, and of pairs of a query and a key
        self._read: dict[int, int] = {}  # by sequence id
        self._guesses: dict[int, list[int]] = {}  # in this step
        self._slots: dict[int, dict[int, int]] = {}  # of recurrent states, by sequence id and by position
        self._free_slots = list(reversed(range(model.capacity.state_slots)))

    @torch.inference_mode()
    def warm_up(self) -> None:
        """While every block is free."""
        for index, length in enumerate((1, 1, min(WARM_UP_TOKENS, self._model.capacity.context))):
            blocks = list(range(math.ceil(length / self._model.decoder.block_size)))
            self._forward([Span(-1, [0] * length, 0, [blocks], logit_count=1)])
            if index == 0:  # it pays for what is done only once
                self._cost.reset()

    def offer(self, sequence: Sequence, chances: Chances, sharing: int) -> Offer | None:
        """`sharing` sequences would share each of its steps."""
        length = len(sequence.tokens)
        if length + MAX_DEPTH > self._model.capacity.context:
            return None
        read = self._read.get(sequence.id, 0)
        token_rate, pair_rate = self._cost.rates
        catching_up = token_rate * (length - read) + pair_rate * attention_pairs(read, length)
        steps_left = max(1, min(PAYBACK_STEPS, sequence.max_tokens - sequence.generated))
        seconds = self._cost.fixed / sharing + token_rate + pair_rate * length + catching_up / steps_left
        chance = chances.of(ANY_TOKEN, FIRST_BELIEF)
        return Offer([chance**depth for depth in range(1, MAX_DEPTH + 1)], seconds)

    @torch.inference_mode()
    def drafts(self, orders: list[Order], min_chance: float) -> dict[int, Draft]:
        """By sequence id. A draft ends once its next token is not expected to have `min_chance`."""
        orders = self._catch_up(self._with_slots(orders))
        drafts = {order.sequence.id: Draft(Source.DRAFT_MODEL) for order in orders}
        while orders:
            spans = [self._next_span(order, drafts[order.sequence.id]) for order in orders]
            best = self._forward(spans)[:, : self._vocabulary].softmax(1).nan_to_num(0).max(1)
            for order, confidence, token in zip(orders, best.values.tolist(), best.indices.tolist(), strict=True):
                reached = CONFIDENCES[bisect.bisect_right(CONFIDENCES, confidence) - 1]
                kind = (Source.DRAFT_MODEL, reached)
                drafts[order.sequence.id].add(token, kind, order.chances.of(kind, belief=(1 + 3 * reached) / 4))
            orders = [order for order in orders if _goes_on(order, drafts[order.sequence.id], min_chance)]
        self._guesses = {sequence_id: list(draft.tokens) for sequence_id, draft in drafts.items()}
        return drafts

    def settle(self, sequence: Sequence, gained: list[int], chances: Chances) -> None:
        """The sequence has gained these tokens. What was read of a wrong guess must be read again."""
        guesses = self._guesses.pop(sequence.id, None)
        if guesses is None:
            return
        confirmed = len(sequence.tokens) - len(gained)
        for guess, actual in zip(guesses, gained, strict=False):
            chances.record(ANY_TOKEN, guess == actual)
            if guess != actual:
                break
            confirmed += 1
        self._rewind(sequence, confirmed)

    def forget(self, sequence_id: int) -> None:
        self._read.pop(sequence_id, None)
        self._guesses.pop(sequence_id, None)
        self._free_slots += self._slots.pop(sequence_id, {}).values()

    def _rewind(self, sequence: Sequence, confirmed: int) -> int:
        """Returns how far it has then read. The last token is left, for its logits. Only the state there is kept."""
        read = min(self._read.get(sequence.id, 0), confirmed, len(sequence.tokens) - 1)
        if slots := self._slots.get(sequence.id):
            read = max((position for position in slots if position <= read), default=0)
            self._free_slots += [slots.pop(position) for position in list(slots) if position != read]
        self._read[sequence.id] = read
        return read

    def _with_slots(self, orders: list[Order]) -> list[Order]:
        """As many of them, and as deep, as there are slots for."""
        if not self._model.capacity.state_slots:
            return orders
        new = [order for order in orders if order.sequence.id not in self._slots]
        room = max(0, self._model.capacity.state_slots // MIN_SLOTS_EACH - len(self._slots))
        orders = [order for order in orders if order.sequence.id in self._slots] + new[:room]
        free = len(self._free_slots)
        return [order._replace(depth=min(order.depth, max(1, free // len(orders)))) for order in orders[:free]]

    def _catch_up(self, orders: list[Order]) -> list[Order]:
        """Returns those that are ready to draft. It reads one step's worth, so a long prompt stalls nobody."""
        room = self._model.capacity.step_tokens - len(orders)
        ready = []
        spans = []
        for order in orders:
            tokens = order.sequence.tokens
            read = self._rewind(order.sequence, len(tokens))
            behind = len(tokens) - 1 - read
            if behind <= room:
                ready.append(order)
            elif room:
                spans.append(self._span(order, tokens[read : read + room], logit_count=0))
            room -= min(room, behind)
        if spans:
            self._forward(spans)
        return ready

    def _next_span(self, order: Order, draft: Draft) -> Span:
        unread = draft.tokens[-1:] or order.sequence.tokens[self._read[order.sequence.id] :]
        return self._span(order, unread, logit_count=1)

    def _span(self, order: Order, tokens: list[int], logit_count: int) -> Span:
        """Its tokens then count as read."""
        start = self._read[order.sequence.id]
        self._read[order.sequence.id] += len(tokens)
        known = [min(token, self._vocabulary - 1) for token in tokens]
        states = StateSlots()
        if self._model.capacity.state_slots:
            slots = self._slots.setdefault(order.sequence.id, {})
            stop = start + len(tokens)
            slots[stop] = self._free_slots.pop()
            states = StateSlots(slots.get(start, NO_SLOT), ((stop, slots[stop]),))
        return Span(order.sequence.id, known, start, [order.blocks], logit_count, states=states)

    def _forward(self, spans: list[Span]) -> torch.Tensor:
        started = self._clock()
        logits = self._model.decoder.forward(spans)
        Fence(self._model.device, self._clock).wait()
        tokens = sum(len(span.tokens) for span in spans)
        pairs = sum(attention_pairs(span.start, span.start + len(span.tokens)) for span in spans)
        self._cost.observe(self._clock() - started, tokens, pairs)
        return logits


def _goes_on(order: Order, draft: Draft, min_chance: float) -> bool:
    expected = draft.last_chance * order.chances.of(ANY_TOKEN, FIRST_BELIEF)
    return len(draft.tokens) < order.depth and expected > min_chance
