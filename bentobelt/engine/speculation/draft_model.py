"""Drafts by a small model with the same tokenizer."""

from collections.abc import Callable

from adaptive_batching.tokens.sequence import Sequence
from bentobelt.engine.speculation.drafter import Drafter, Order
from bentobelt.engine.speculation.drafts import Draft
from bentobelt.kernels.batch import NO_SLOT, Span, StateSlots
from bentobelt.loading.loader import LoadedModel

STATE_SLOTS = 32  # if it has recurrent layers
MIN_SLOTS_EACH = 3  # for a sequence that it drafts for: the state that is kept, and those after two guesses
WARM_UP_TOKENS = 16


class DraftModel(Drafter):
    """It reads a sequence only when it is to draft for it, and keeps account of how far it has read.

    If it has recurrent layers, it keeps the state after each guess, until it is known which of them were right.
    """

    FIRST_BELIEF = 0.6

    def __init__(self, model: LoadedModel, main: LoadedModel, clock: Callable[[], float]) -> None:
        vocabulary = min(model.vocabulary, main.vocabulary)  # either may be padded
        super().__init__(model, model.decoder.forward, vocabulary, clock)
        self._read: dict[int, int] = {}  # by sequence id
        self._slots: dict[int, dict[int, int]] = {}  # of recurrent states, by sequence id and by position
        self._free_slots = list(reversed(range(model.capacity.state_slots)))
        self._warm_up(1, length=min(WARM_UP_TOKENS, model.capacity.context))

    def forget(self, sequence_id: int) -> None:
        super().forget(sequence_id)
        self._read.pop(sequence_id, None)
        self._free_slots += self._slots.pop(sequence_id, {}).values()

    def _read_of(self, sequence: Sequence) -> int:
        return self._read.get(sequence.id, 0)

    def _ready(self, orders: list[Order]) -> list[Order]:
        return self._catch_up(self._with_slots(orders))

    def _confirm(self, sequence: Sequence, confirmed: int) -> None:
        """The last token is left unread, for its logits. Only the state before it is kept."""
        read = min(self._read_of(sequence), confirmed, len(sequence.tokens) - 1)
        if slots := self._slots.get(sequence.id):
            read = max((position for position in slots if position <= read), default=0)
            self._free_slots += [slots.pop(position) for position in list(slots) if position != read]
        self._read[sequence.id] = read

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
            self._confirm(order.sequence, len(tokens))
            read = self._read_of(order.sequence)
            behind = len(tokens) - 1 - read
            if behind <= room:
                ready.append(order)
            elif room:
                spans.append(self._span(order, tokens[read : read + room], logit_count=0))
            room -= min(room, behind)
        if spans:
            self._likeliest(spans)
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
