"""A model with its draft head, as `graph.draft_head` describes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adaptive_batching.tokens.drafts import MAX_DRAFT
from bentobelt.kernels.batch import GIVEN, KEPT, Span
from bentobelt.kernels.interface import Backend, Capacity, Forward, LoadedProgram
from bentobelt.loading.tuned import TunedDecoder


class HiddenStates(NamedTuple):
    """Those of a span's last tokens."""

    stop: int
    rows: Tensor


class HeadDecoder(TunedDecoder):
    """It keeps each sequence's last hidden states from one step to the next.

    A span that starts after a hit in the prefix cache has none before it, and takes zeros. That can only spoil a draft.
    """

    def __init__(self, model: LoadedProgram, head: LoadedProgram, backend: Backend, capacity: Capacity) -> None:
        super().__init__(model, backend, capacity)
        self._draft = backend.compile(head._replace(layers=dict.fromkeys(head.layers, max(model.layers.values()))))
        self._zeros = torch.zeros_like(backend.hidden_states[0, KEPT])
        self._of_model: dict[int, HiddenStates] = {}  # by sequence
        self._of_head: dict[int, HiddenStates] = {}

    def forward(self, spans: Sequence[Span]) -> Tensor:
        logits, kept = self._run(self._forward, spans)
        self._of_model |= kept
        self._of_head = {}
        return logits

    def draft(self, spans: Sequence[Span]) -> Tensor:
        """The head's logits. A span is one token: the model's next, or the one after the head's last."""
        logits, kept = self._run(self._draft, spans)
        self._of_head |= kept
        return logits

    def forget(self, sequence: int) -> None:
        self._of_model.pop(sequence, None)
        self._of_head.pop(sequence, None)

    @torch.inference_mode()
    def _run(self, forward: Forward, spans: Sequence[Span]) -> tuple[Tensor, dict[int, HiddenStates]]:
        states = self._backend.hidden_states
        torch.stack([self._before(span) for span in spans], out=states[: len(spans), GIVEN])
        logits = forward(spans)
        pieces = []
        stop = 0
        for span in spans:  # the next span may start after any of its drafts
            stop += len(span.tokens)
            pieces.append(states[stop - min(max(1, span.logit_count), 1 + MAX_DRAFT) : stop, KEPT])
        copies = torch.cat(pieces).split([len(piece) for piece in pieces])
        kept = zip(spans, copies, strict=True)
        return logits, {span.sequence: HiddenStates(span.start + len(span.tokens), rows) for span, rows in kept}

    def _before(self, span: Span) -> Tensor:
        """The head's own come first, since the model's at those positions are of drafts that were rejected."""
        for kept in (self._of_head.get(span.sequence), self._of_model.get(span.sequence)):
            if kept and 0 <= kept.stop - span.start < len(kept.rows):
                return kept.rows[span.start - 1 - kept.stop]
        return self._zeros
