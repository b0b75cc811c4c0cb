"""A step's tokens, packed one sequence after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    """Consecutive tokens of one sequence. `blocks` hold its keys and values from position 0 to the span's end."""

    sequence: int
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    logit_count: int  # logits are computed for this many of the span's last tokens
    adapter: Any = None  # from the decoder's `adapter`


def fed_token(row: int) -> int:
    """Stands in a span for the token at this row of what the kernels have been fed."""
    return -1 - row


class Shape(NamedTuple):
    """How large a step is."""

    rows: int
    logit_rows: int
    runs: int
    longest_run: int

    def holds(self, other: "Shape") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))


class Run(NamedTuple):
    """Consecutive rows of one span, which attend together."""

    first_row: int
    rows: int
    position: int  # of its first row
    table_start: int  # where its span's blocks start in `PackedStep.tables`


RUN_FIELDS = len(Run._fields)


@dataclass(frozen=True, slots=True)
class PackedStep:
    """The spans as index arrays, with a row for each token."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    slots: NDArray[np.int32]  # where each token's key and value go: block * block_size + offset
    logit_rows: NDArray[np.int32]  # the rows that need logits
    runs: NDArray[np.int32]  # [runs, RUN_FIELDS]
    tables: NDArray[np.int32]  # every span's blocks, then one spare entry for prefetching

    @property
    def shape(self) -> Shape:
        return Shape(len(self.tokens), len(self.logit_rows), len(self.runs), int(self.runs[:, 1].max(initial=0)))

    def padded(self, shape: Shape, spare_slot: int) -> "PackedStep":
        """The further rows are in no run, and write to the spare slot. The further runs are empty."""
        return PackedStep(
            tokens=_padded(self.tokens, shape.rows),
            positions=_padded(self.positions, shape.rows),
            slots=_padded(self.slots, shape.rows, spare_slot),
            logit_rows=_padded(self.logit_rows, shape.logit_rows),
            runs=_padded(self.runs, shape.runs),
            tables=self.tables,
        )

    @classmethod
    def pack(cls, spans: Sequence[Span], block_size: int, run_length: int) -> "PackedStep":
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        logit_rows: list[int] = []
        runs: list[int] = []  # flat, since NumPy is slow to read named tuples
        tables: list[int] = []
        for span in spans:
            first_row = len(tokens)
            count = len(span.tokens)
            places = range(span.start, span.start + count)
            tokens += span.tokens
            positions += places
            slots += [span.blocks[place // block_size] * block_size + place % block_size for place in places]
            logit_rows += range(len(tokens) - span.logit_count, len(tokens))
            for offset in range(0, count, run_length):
                rows = min(run_length, count - offset)
                runs += Run(first_row + offset, rows, span.start + offset, len(tables))
            tables += span.blocks
        tables.append(0)
        return cls(
            tokens=np.array(tokens, np.int32),
            positions=np.array(positions, np.int32),
            slots=np.array(slots, np.int32),
            logit_rows=np.array(logit_rows, np.int32),
            runs=np.array(runs, np.int32).reshape(-1, RUN_FIELDS),
            tables=np.array(tables, np.int32),
        )


def _padded(array: NDArray[np.int32], length: int, filling: int = 0) -> NDArray[np.int32]:
    padded = np.full((length, *array.shape[1:]), filling, np.int32)
    padded[: len(array)] = array
    return padded
