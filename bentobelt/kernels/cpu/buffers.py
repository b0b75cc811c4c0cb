"""Instructions on rows that have no memory yet, and the buffers that those get by their lifetimes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, WIDTH, round_up

SPARE_ROWS = 1  # after a buffer's last, since a kernel may read a whole line from any column


@dataclass(frozen=True, eq=False)
class Rows:
    """What one instruction writes, in float32."""

    width: int
    count_field: str = "row_count"  # the field of `records.STEP` that says how many rows there are
    spare: int = 0  # further columns that may be written
    within: "Rows | None" = None  # if it is only some columns of those, from `column` on
    column: int = 0

    @property
    def whole(self) -> "Rows":
        return self.within or self


Fields: TypeAlias = dict[str, Rows | torch.Tensor | float | None]  # of `records.OP`. Rows fill a stride too


@dataclass(frozen=True)
class Instruction:
    """It must not count on what its buffer held before, even in the padding after a row's last column."""

    code: int
    out: Rows
    fields: Mapping[str, Rows | torch.Tensor | float | None]
    in_place: Rows | None = None  # `out` takes over the buffer of these, with what it holds
    column: int = 0  # the first that it writes
    scratch_floats: int = 0  # that each thread needs

    @property
    def inputs(self) -> dict[str, Rows]:
        return {name: value for name, value in self.fields.items() if isinstance(value, Rows)}


class Buffer(NamedTuple):
    width: int
    number: int  # among those of its width


def assign(instructions: Sequence[Instruction], outside: Collection[Rows]) -> dict[Rows, Buffer | Rows]:
    """A buffer is given out again after its last use. Rows that are `outside` get none, and stand for themselves."""
    last_use = {}
    for index, instruction in enumerate(instructions):
        for rows in (*instruction.inputs.values(), instruction.in_place or instruction.out, instruction.out):
            last_use[rows.whole] = index
    homes: dict[Rows, Buffer | Rows] = {rows: rows for rows in outside}
    free: dict[int, list[Buffer]] = defaultdict(list)  # by width
    made: Counter[int] = Counter()
    for index, instruction in enumerate(instructions):
        out = instruction.out
        width = padded_width(out)
        if instruction.in_place:
            homes[out] = homes[instruction.in_place]
        elif out not in homes:
            made[width] += not free[width]
            # The last one freed is the likeliest to be in a cache.
            homes[out] = free[width].pop() if free[width] else Buffer(width, made[width])
        # Inputs are freed only once the output has its buffer, so that it is never one of theirs.
        for rows in dict.fromkeys(rows.whole for rows in instruction.inputs.values()):
            if last_use[rows] == index and isinstance(home := homes[rows], Buffer):
                free[home.width].append(home)
    return homes


def padded_width(rows: Rows) -> int:
    """The tile writes whole panels. An odd number of cache lines keeps its rows in different cache sets."""
    width = round_up(rows.width + rows.spare, WIDTH)
    if width % (2 * CACHE_LINE_FLOATS) == 0:
        width += CACHE_LINE_FLOATS
    return width
