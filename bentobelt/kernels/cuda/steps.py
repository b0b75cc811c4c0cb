"""Running steps as graphs: each is padded to the next of a few shapes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from adaptive_batching.tokens.cache.windows import most_pages
from bentobelt.graph.nodes import OnHost, Value
from bentobelt.kernels.batch import RUN_FIELDS, SPAN_FIELDS, Shape, Span
from bentobelt.kernels.cuda.graphs import Record
from bentobelt.kernels.interface import LoadedProgram
from bentobelt.kernels.reference.backend import Alive, FixedInputs, ReferenceBackend

DECODE_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
MIXED_ROWS = (4, 8, 16, 32, 64, 128, 256, 384, 512)  # a larger step takes longer than its launches do
MAX_LOGIT_ROWS = DECODE_ROWS[-1]
MAX_CUT_ROWS = 32  # beyond this, the CPU's share of a step takes longer than the launches do


class GraphedSteps:
    """A shape's graph is captured when it is first needed. Steps that fit none run eagerly.

    A program with OnHost values has a graph for each piece between those.
    """

    def __init__(self, backend: ReferenceBackend, loaded: LoadedProgram, record: Record) -> None:
        self._backend = backend
        self._loaded = loaded
        self._record = record
        self._shapes = _shapes(backend.capacity.sequences, backend.capacity.step_tokens, backend.run_length)
        if loaded.program.is_draft_head:
            self._shapes = [shape for shape in self._shapes if shape.longest_run == 1]
        if any(map(_is_on_host, loaded.program.values)):
            self._shapes = [shape for shape in self._shapes if shape.rows <= MAX_CUT_ROWS]
        self._graphs: dict[
            tuple[Shape, bool], list[Callable[[], object]]
        ] = {}  # by shape, and by whether it has adapters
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
            self._graphs[key] = list(self._capture())
        for replay in self._graphs[key]:
            replay()
        assert self._logits is not None
        return self._logits[: sum(span.logit_count for span in spans)]

    def capture_all(self) -> None:
        """Those without adapters. The largest first, so that the others can use its memory."""
        for shape in sorted(self._shapes, reverse=True):
            self.run([], shape)

    def _capture(self) -> Iterator[Callable[[], object]]:
        """Each piece finds the results of earlier ones where those first put them. What it computes now is not used."""
        alive: Alive = {}
        for is_on_host, values in itertools.groupby(self._loaded.program.values, _is_on_host):
            if is_on_host:
                for value in values:
                    run = partial(self._run, [value], alive)
                    alive = run()
                    yield partial(_run_into, run, value, alive[value])
            else:
                replay = self._record(partial(self._run, list(values), alive))
                alive = replay()
                yield replay

    def _run(self, values: list[Value], before: Alive) -> Alive:
        alive = self._backend.run_values(self._loaded, values, before)
        if values[-1] is not self._loaded.program.values[-1]:
            return alive
        logits = alive[values[-1]]
        if self._logits is None:  # in the run before the first capture
            rows = max(shape.logit_rows for shape in self._shapes)
            self._logits = logits.new_empty(rows, logits.shape[1], dtype=torch.float32)
        self._logits[: len(logits)].copy_(logits)
        return {}


def _is_on_host(value: Value) -> bool:
    return isinstance(value, OnHost)


def _run_into(run: Callable[[], Alive], value: Value, target: Tensor) -> None:
    target.copy_(run()[value])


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
