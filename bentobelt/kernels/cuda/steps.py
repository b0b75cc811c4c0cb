"""Running steps as graphs: each is padded to the next of a few shapes."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from adaptive_batching.tokens.cache.windows import most_pages
from bentobelt.kernels.batch import RUN_FIELDS, SPAN_FIELDS, Shape, Span
from bentobelt.kernels.cuda.graphs import Replay
from bentobelt.kernels.reference.backend import FixedInputs, ReferenceBackend

DECODE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
MIXED_ROWS = (4, 8, 16, 32, 64, 128, 256, 384, 512)  # a larger step takes longer than its launches do
MAX_LOGIT_ROWS = DECODE_ROWS[-1]


class GraphedSteps:
    """A shape's graph is captured when it is first needed. Steps that fit none run eagerly."""

    def __init__(
        self, backend: ReferenceBackend, forward: Callable[[], Tensor], record: Callable[[Replay], Replay]
    ) -> None:
        self._backend = backend
        self._forward = forward
        self._record = record
        self._shapes = _shapes(backend.capacity.sequences, backend.capacity.step_tokens, backend.run_length)
        self._graphs: dict[tuple[Shape, bool], Replay] = {}  # by shape, and by whether it has adapters
        rows = max(shape.rows for shape in self._shapes)
        capacity = backend.capacity
        windows = backend.layout.windows
        pages = most_pages(capacity.context, windows, capacity.step_tokens, backend.block_size)
        self._table_room = capacity.sequences * pages
        # Its token, position, logit row, previous row, saved state and span; and its slots and runs.
        for_a_row = 5 + SPAN_FIELDS + len(windows) * (1 + RUN_FIELDS) + backend.layout.holds_source * RUN_FIELDS
        self._inputs = torch.zeros(rows * for_a_row + self._table_room + 1, dtype=torch.int64, device=backend.device)
        self._logits: Tensor | None = None  # that every graph writes to

    def shape_for(self, spans: Sequence[Span]) -> Shape | None:
        lengths = [len(span.tokens) for span in spans]
        run_length = self._backend.run_length
        needed = Shape(
            rows=sum(lengths),
            logit_rows=sum(span.logit_count for span in spans),
            runs=sum(math.ceil(length / run_length) for length in lengths),
            longest_run=min(run_length, max(lengths)),
        )
        if sum(len(table) for span in spans for table in span.tables) > self._table_room:
            return None
        return next((shape for shape in self._shapes if shape.holds(needed)), None)

    @torch.inference_mode()
    def run(self, spans: Sequence[Span], shape: Shape) -> Tensor:
        self._backend.begin(spans, FixedInputs(self._inputs, shape))
        key = (shape, bool(self._backend.segments.of_rows))
        if key not in self._graphs:
            self._graphs[key] = self._record(self._forward_into_logits)
        return self._graphs[key]()[: sum(span.logit_count for span in spans)]

    def capture_all(self) -> None:
        """Those without adapters. The largest first, so that the others can use its memory."""
        for shape in sorted(self._shapes, reverse=True):
            self.run([], shape)

    def _forward_into_logits(self) -> Tensor:
        logits = self._forward()
        if self._logits is None:  # in the run before the first capture
            rows = max(shape.logit_rows for shape in self._shapes)
            self._logits = logits.new_empty(rows, logits.shape[1], dtype=torch.float32)
        return self._logits[: len(logits)].copy_(logits)


def _shapes(sequences: int, step_tokens: int, run_length: int) -> list[Shape]:
    """In the order in which to try them."""
    decodes = [Shape(rows, rows, rows, longest_run=1) for rows in _enough_for(DECODE_ROWS, sequences)]
    mixed = [
        Shape(rows, min(rows, MAX_LOGIT_ROWS), min(rows, sequences + rows // run_length), min(rows, run_length))
        for rows in _enough_for(MIXED_ROWS, step_tokens)
    ]
    return decodes + mixed


def _enough_for(sizes: Sequence[int], largest: int) -> list[int]:
    """Up to the first that holds `largest`."""
    return [size for smaller, size in zip([0, *sizes], sizes, strict=False) if smaller < largest]
