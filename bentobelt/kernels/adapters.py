"""LoRA as every device computes it: x shrinks to an adapter's ranks, and those expand into the product's outputs.

A site is a product that an adapter can add to. A packed adapter starts with a `Site` for each of them, in order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.batch import Span
from bentobelt.lowrank import MAX_RANK, Update

MAX_SITE_RANKS = 3 * MAX_RANK  # of queries, keys and values together
ALIGNMENT = 64  # bytes
ANY_ROWS = 2**30


class Site(NamedTuple):
    """Where an adapter adds nothing, all is 0. Arrays are given by address."""

    a: int = 0  # [ranks, inputs], which a CPU holds in panels
    ranks: int = 0
    b: int = 0  # [panels, depth, a panel's columns]
    panels: int = 0
    depth: int = 0
    first_ranks: int = 0  # [panels] of int64: a panel reads `depth` ranks, from this one on


SITE_FIELDS = len(Site._fields)
SITE_ADDRESSES = [Site._fields.index(name) for name in ("a", "b", "first_ranks")]


class Segment(NamedTuple):
    """Consecutive rows that have the same adapter."""

    first_row: int
    rows: int
    adapter: Any


class Segments(NamedTuple):
    """Of a step. Rows of the base model are in none."""

    of_rows: list[Segment]
    of_logit_rows: list[Segment]

    @classmethod
    def find(cls, spans: Sequence[Span], longest: int = ANY_ROWS) -> "Segments":
        if all(span.adapter is None for span in spans):
            return cls([], [])
        of_rows = _segments(spans, [len(span.tokens) for span in spans], longest)
        of_logit_rows = _segments(spans, [span.logit_count for span in spans], longest)
        return cls(of_rows, of_logit_rows)


def _segments(spans: Sequence[Span], row_counts: Sequence[int], longest: int) -> list[Segment]:
    whole: list[Segment] = []
    row = 0
    for span, count in zip(spans, row_counts, strict=True):
        if whole and whole[-1].adapter is span.adapter:
            whole[-1] = Segment(whole[-1].first_row, whole[-1].rows + count, span.adapter)
        else:
            whole.append(Segment(row, count, span.adapter))
        row += count
    cut = []
    for first_row, rows, adapter in whole:
        if adapter is not None:
            for offset in range(0, rows, longest):
                cut.append(Segment(first_row + offset, min(longest, rows - offset), adapter))
    return cut


def stacked(updates: Sequence[Update]) -> tuple[Tensor, Tensor]:
    """The updates to one matrix as a single a and b, which is 0 outside their blocks."""
    a = torch.cat([torch.from_numpy(update.a) for update in updates])
    b = torch.zeros(max(update.column + len(update.b) for update in updates), len(a))
    rank = 0
    for update in updates:
        b[update.column : update.column + len(update.b), rank : rank + len(update.a)] = torch.from_numpy(update.b)
        rank += len(update.a)
    return a, b


class SiteWeights(NamedTuple):
    number: int
    a: Tensor  # with no rows if an earlier site has shrunk the same input
    b: Tensor


def pack(
    sites: Iterable[SiteWeights], site_count: int, columns: int, dtype: torch.dtype, allocate: Callable[[int], Tensor]
) -> Tensor:
    """As one piece of bytes, in which a panel has this many `columns`."""
    table = torch.zeros(site_count, SITE_FIELDS, dtype=torch.int64)
    pieces: dict[int, Tensor] = {}  # by offset
    size = table.nbytes

    def place(piece: Tensor) -> int:
        nonlocal size
        offset = size + -size % ALIGNMENT
        if piece.numel():
            pieces[offset] = piece.contiguous()
        size = offset + piece.nbytes
        return offset

    for number, a, b in sites:
        panels, first_ranks = _panels(b, columns)
        site = Site(
            a=place(a.to(dtype)),
            ranks=len(a),
            b=place(panels.to(dtype)),
            panels=len(panels),
            depth=panels.shape[1],
            first_ranks=place(first_ranks),
        )
        table[number] = torch.tensor(site)
    memory = allocate(size)
    table[:, SITE_ADDRESSES] += memory.data_ptr()
    for offset, piece in {0: table, **pieces}.items():
        memory[offset : offset + piece.nbytes] = piece.view(-1).view(torch.uint8)
    return memory


def _panels(b: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """The panels and their first ranks. They leave out the ranks that belong to the matrix's other parts."""
    if not b.any():
        return torch.empty(0, 0, columns), torch.empty(0, dtype=torch.int64)
    ranks = b.shape[1]
    whole = functional.pad(b, (0, 0, 0, -len(b) % columns)).view(-1, columns, ranks).transpose(1, 2)
    is_used = whole.ne(0).any(2)
    numbers = torch.arange(ranks)
    starts = torch.where(is_used, numbers, ranks).amin(1)
    stops = torch.where(is_used, numbers + 1, 0).amax(1)
    depth = int((stops - starts).max())
    first_ranks = starts.clamp(max=ranks - depth)
    return whole[torch.arange(len(whole))[:, None], first_ranks[:, None] + torch.arange(depth)], first_ranks
