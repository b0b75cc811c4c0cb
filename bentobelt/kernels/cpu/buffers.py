"""A forward pass recorded on symbolic values, and the buffers that those values get by their lifetimes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, TALL, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages


@dataclass(frozen=True, eq=False)
class Rows:
    """What one operation writes. It has no memory until the whole pass is known."""

    width: int
    count_field: str  # the field of `program.STEP` that says how many rows there are
    spare: int = 0  # further columns that may be written


@dataclass(frozen=True)
class Operation:
    """It must not count on what its buffer held before, even in the padding after a row's last column."""

    code: int
    x: Rows | None
    out: Rows
    fields: Mapping[str, torch.Tensor | float | None]  # the rest of `program.OP`
    in_place: Rows | None = None  # `out` takes over this value's buffer, with what it holds
    column: int = 0  # the first that it writes
    shrunk: Rows | None = None  # `x` in the ranks of each row's adapter

    @property
    def inputs(self) -> list[Rows]:
        return [rows for rows in (self.x, self.in_place, self.shrunk) if rows is not None]


def assign(operations: Sequence[Operation], result: Rows, max_rows: int) -> dict[Rows, torch.Tensor]:
    """A buffer for each value, with room for whole tiles. It is given out again after the value's last use."""
    last_use = _last_uses(operations, result)
    buffers: dict[Rows, torch.Tensor] = {}
    free: dict[int, list[torch.Tensor]] = defaultdict(list)  # by padded width
    for index, operation in enumerate(operations):
        out = operation.out
        if operation.in_place is not None:
            if last_use[operation.in_place] > index or operation.in_place is operation.x:
                raise ValueError("a value is overwritten in place, so nothing may read it afterwards")
            buffers[out] = buffers[operation.in_place]
        elif free[padded_width(out)]:
            buffers[out] = free[padded_width(out)].pop()  # the last one freed is the likeliest to be in a cache
        else:
            buffers[out] = _allocate(max_rows + TALL, padded_width(out))
        # Inputs are freed only once the output has its buffer, so that it is never one of theirs.
        for rows in (*operation.inputs, out):
            if last_use[rows] == index and rows is not operation.in_place:
                free[buffers[rows].shape[1]].append(buffers[rows])
    return buffers


def _last_uses(operations: Sequence[Operation], result: Rows) -> dict[Rows, int]:
    last_use = {}
    for index, operation in enumerate(operations):
        for rows in (*operation.inputs, operation.out):
            last_use[rows] = index
    last_use[result] = len(operations)
    return last_use


def padded_width(rows: Rows) -> int:
    """The tile writes whole panels. An odd number of cache lines keeps its rows in different cache sets."""
    width = round_up(rows.width + rows.spare, WIDTH)
    if width % (2 * CACHE_LINE_FLOATS) == 0:
        width += CACHE_LINE_FLOATS
    return width


def _allocate(rows: int, width: int) -> torch.Tensor:
    return pages(rows * width * FLOAT_BYTES).view(torch.float32).view(rows, width)
