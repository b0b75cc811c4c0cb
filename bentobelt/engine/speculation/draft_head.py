"""Drafts by the model's own draft head (MTP)."""

from collections.abc import Callable
from typing import cast

from adaptive_batching.tokens.sequence import Sequence
from bentobelt.engine.speculation.drafter import Drafter, Order
from bentobelt.engine.speculation.drafts import Draft
from bentobelt.kernels.batch import Span
from bentobelt.loading.head_decoder import HeadDecoder
from bentobelt.loading.loader import LoadedModel

WARM_UP_SEQUENCES = 8


class DraftHead(Drafter):
    """It keeps no accounts, since the model's own steps fill its cache, and overwrite what its drafts left there."""

    FIRST_BELIEF = 0.8

    def __init__(self, model: LoadedModel, clock: Callable[[], float]) -> None:
        super().__init__(model, cast(HeadDecoder, model.decoder).draft, model.vocabulary, clock)
        self._warm_up(min(WARM_UP_SEQUENCES, model.capacity.sequences), length=1)

    def _read_of(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1

    def _ready(self, orders: list[Order]) -> list[Order]:
        return orders

    def _next_span(self, order: Order, draft: Draft) -> Span:
        sequence = order.sequence
        position = len(sequence.tokens) + len(draft.tokens) - 1
        span = Span(sequence.id, (draft.tokens or sequence.tokens)[-1:], position, [order.blocks], logit_count=1)
        if order.images:
            return span._replace(rope_positions=order.images.positions_in_rope(position, position + 1))
        return span

    def _confirm(self, sequence: Sequence, confirmed: int) -> None:
        pass
