"""The texts of an encoder's padded batch, in pieces that go through a layer together."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bentobelt.kernels.batch import Padding
from bentobelt.kernels.cpu import records

PIECE_ROWS = 384  # of whole texts. More would not stay in the caches


class Piece(NamedTuple):
    rows: NDArray[np.int32]  # where its tokens are in the padded batch
    runs: NDArray[np.void]  # a `records.RUN` for each text


@functools.lru_cache(1)
def pieces(padding: Padding) -> list[Piece]:
    """A text's tokens that are seen come first, and its run's `position` counts them."""
    is_seen = padding.is_seen
    texts, positions = is_seen.shape
    seen = is_seen.sum(1)
    if padding.skips_masked:
        rows = np.flatnonzero(is_seen)
        seen = lengths = seen[seen > 0]
    else:
        rows = (np.argsort(~is_seen, axis=1, kind="stable") + positions * np.arange(texts)[:, None]).ravel()
        lengths = np.full(texts, positions)
    found = []
    for group in _groups(lengths.tolist()):
        runs = np.zeros(len(group), records.RUN)
        runs["rows"] = group
        runs["first_row"] = np.cumsum(group) - group
        runs["position"] = seen[: len(group)]
        found.append(Piece(rows[: sum(group)].astype(np.int32), runs))
        rows = rows[sum(group) :]
        seen = seen[len(group) :]
    return found


def _groups(lengths: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    for length in lengths:
        if group and sum(group) + length > PIECE_ROWS:
            yield group
            group = []
        group.append(length)
    if group:
        yield group
