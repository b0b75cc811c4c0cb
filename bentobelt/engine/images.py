"""The images of a prompt: where their tokens are, and what the model needs of them for a span."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adaptive_batching.tokens.sequence import Image
from bentobelt.kernels.batch import ImageRows, Span


@dataclass(frozen=True, eq=False)
class Crop:
    """What the tower encodes at once: a whole image, or one tile of it."""

    pixels: NDArray[np.uint8]
    digest: bytes
    work: int
    grid: tuple[int, int]  # of its tokens


class PlacedCrop(NamedTuple):
    crop: Crop
    positions: NDArray[np.int32]  # of its tokens in the prompt, which may have others between them


@dataclass(frozen=True, eq=False)
class PromptImages:
    placed: Sequence[PlacedCrop]
    are_indivisible: bool
    rope_positions: NDArray[np.int32] | None  # with M-RoPE: [tokens, 3], as far as the last image's end

    @classmethod
    def of(cls, placed: Sequence[PlacedCrop], are_indivisible: bool, has_mrope: bool) -> "PromptImages":
        return cls(placed, are_indivisible, _mrope_positions(placed) if has_mrope else None)

    def for_scheduler(self) -> tuple[Image, ...]:
        return tuple(
            Image(int(positions[0]), int(positions[-1]) + 1, crop.digest, crop.work, self.are_indivisible)
            for crop, positions in self.placed
        )

    def add_to(self, span: Span, features_of: Callable[[bytes], Any]) -> Span:
        """`features_of` takes a crop's digest."""
        start, stop = span.start, span.start + len(span.tokens)
        rows, features, ends = [], [], []
        for crop, positions in self.placed if start <= self.placed[-1].positions[-1] else ():
            first, last = positions.searchsorted([start, stop])
            if first < last:
                rows.append(positions[first:last] - start)
                features.append(features_of(crop.digest)[first:last])
                ends.append(np.full(last - first, positions[-1] + 1, np.int32))
        images = ImageRows(np.concatenate(rows), features, np.concatenate(ends)) if rows else None
        return span._replace(images=images, rope_positions=self.positions_in_rope(start, stop))

    def positions_in_rope(self, start: int, stop: int) -> NDArray[np.int32] | None:
        known = self.rope_positions
        if known is None:
            return None
        later = np.arange(max(start, len(known)), stop, dtype=np.int32) + (known[-1].max() + 1 - len(known))
        return np.concatenate([known[start:stop], later[:, None].repeat(3, 1)])


def _mrope_positions(placed: Sequence[PlacedCrop]) -> NDArray[np.int32]:
    """An image's tokens have one time, and their own line and column. The text goes on after the largest of those."""
    parts = []
    done = 0
    position = 0
    for crop, positions in placed:
        parts.append(position + np.arange(positions[0] - done)[:, None].repeat(3, 1))
        position += len(parts[-1])
        parts.append(position + np.indices((1, *crop.grid)).reshape(3, -1).T)
        position += max(crop.grid)
        done = positions[-1] + 1
    return np.concatenate(parts).astype(np.int32)
