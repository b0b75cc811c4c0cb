"""Sharing a device's time between its streams and its batches."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from adaptive_batching.cost import SHARED_GAP


class Pacing:
    """While a stream is open on a thread, all other work between two of its items gets a part of the target gap."""

    def __init__(self, target_gap: float) -> None:
        self._target_gap = target_gap
        self._streams = 0
        self._busy_slots: set[Hashable] = set()

    @contextmanager
    def stream(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    def batch_seconds(self, slot: Hashable) -> float:
        """How long this slot's next batch may take. It counts as busy until it says that it will `rest`."""
        self._busy_slots.add(slot)
        if not self._streams:
            return math.inf
        return SHARED_GAP * self._target_gap / len(self._busy_slots)

    def step_seconds(self, lane: Hashable, own_streams: int) -> float:
        """As `batch_seconds`, for an engine, which itself sees to the gaps of its own streams."""
        if self._streams > own_streams:
            return self.batch_seconds(lane)
        self.rest(lane)
        return math.inf

    def rest(self, slot: Hashable) -> None:
        self._busy_slots.discard(slot)
