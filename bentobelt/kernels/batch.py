"""A step's tokens, packed one sequence after another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. `blocks` hold its keys and values from position 0 to the span's end."""

    sequence: int
    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    logit_rows: int  # logits are computed for this many of the span's last tokens


@dataclass(frozen=True, slots=True)
class Batch:
    """The spans as index arrays. A run is up to `run_length` consecutive rows of one sequence."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    slots: NDArray[np.int32]  # where each token's key and value go: block * block_size + offset
    wanted: NDArray[np.int32]  # the rows that need logits
    runs: NDArray[np.int32]  # [runs, 4]: first row, rows, first position, where its blocks start in `tables`
    tables: NDArray[np.int32]  # every span's blocks, then one spare entry for prefetching

    @classmethod
    def pack(cls, spans: Sequence[Span], block_size: int, run_length: int) -> "Batch":
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        runs: list[tuple[int, int, int, int]] = []
        tables: list[int] = []
        for span in spans:
            row, count = len(tokens), len(span.tokens)
            places = range(span.start, span.start + count)
            tokens += span.tokens
            positions += places
            slots += [span.blocks[place // block_size] * block_size + place % block_size for place in places]
            wanted += range(row + count - span.logit_rows, row + count)
            for at in range(0, count, run_length):
                runs.append((row + at, min(run_length, count - at), span.start + at, len(tables)))
            tables += span.blocks
        return cls(*(np.array(each, np.int32) for each in (tokens, positions, slots, wanted, runs, [*tables, 0])))
