"""Which rows form the next batch, and whether to wait for more. Plain data in, a plan out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from adaptive_batching.cost import CostModel
from adaptive_batching.equality import same

LOOKAHEAD = 256  # the oldest rows, among which similar lengths are sought
FULL_BATCHES_TO_REGROW = 200


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How calls to one function are batched.

    max_size: the most rows in a batch. A larger call is split, and its results are joined in order.
    max_wait_ms: the longest that an idle model is kept waiting for more rows, and only when that pays.
    target_latency_ms: batches shrink so that a call which waits out one batch and runs in the next meets this.
    length: a row's length. Rows of similar length then run together.
    max_padded: the most that rows times the longest length may come to. A single row always runs.
    sizes: the only batch sizes that the function sees. The last row is repeated to fill up.
    flush_after_ms: instead of adapting, run when a batch is full or nothing has arrived for this long.
    """

    max_size: int = 32
    max_wait_ms: float = 10
    target_latency_ms: float | None = None
    length: Callable[[Any], int] | None = None
    max_padded: int | None = None
    sizes: Sequence[int] = ()
    flush_after_ms: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_size", "target_latency_ms", "max_padded", "flush_after_ms"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        if not self.max_wait_ms >= 0:
            raise ValueError(f"max_wait_ms must be 0 or more, not {self.max_wait_ms}")
        if self.max_padded and not self.length:
            raise ValueError("max_padded needs a length function")
        if not all(0 < size <= self.max_size for size in self.sizes):
            raise ValueError(f"sizes must be between 1 and max_size ({self.max_size}), not {self.sizes}")

    def filled(self, rows: int) -> int:
        """How many rows the function is given for this many real ones."""
        return min((size for size in self.sizes if size >= rows), default=rows)


class Row(NamedTuple):
    call: Any
    place: int
    length: int
    arrived: float


@dataclass(eq=False)
class _Group:
    """Rows that may share a batch, oldest first."""

    key: Any
    rows: list[Row] = field(default_factory=list)


class Policy:
    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._most = max(batching.sizes, default=batching.max_size)
        self._groups: list[_Group] = []
        self._cost = CostModel(1)
        self._memory_cap, self._fitted = math.inf, 0
        self._largest = 0  # the size of the largest batch that has run
        self._last_rows = 0
        self._gap = 0.0  # from the last arrival or result to the next arrival
        self._crowd = 0  # the calls in hand when the last batch ended: those to expect for the next
        self._last_arrival = self._last_result = -math.inf

    def add(self, call: Any, key: Any, lengths: Sequence[int], now: float) -> None:
        gap = now - max(self._last_arrival, self._last_result)
        self._gap += 0.1 * (min(gap, 2e-3 * self._batching.max_wait_ms) - self._gap)
        self._last_arrival = now
        group = next((group for group in self._groups if same(group.key, key)), None)
        if group is None:
            self._groups.append(group := _Group(key))
        group.rows += [Row(call, place, max(1, length), now) for place, length in enumerate(lengths)]

    def remove(self, call: Any) -> None:
        for group in self._groups:
            group.rows = [row for row in group.rows if row.call is not call]
        self._groups = [group for group in self._groups if group.rows]

    def plan(self, now: float, max_seconds: float = math.inf) -> list[Row] | float:
        """Take the rows to run now, or say how many seconds to wait. The oldest ready row is always among them."""
        soonest = math.inf
        limit = min(self._size_limit(), self._size_within(max_seconds))
        for group in sorted(self._groups, key=lambda group: group.rows[0].arrived):
            due = self._due(group.rows, limit)
            if due <= now:
                chosen = self._choose(group.rows[: max(LOOKAHEAD, self._most)], limit)
                batch = [group.rows.pop(index) for index in sorted(chosen, reverse=True)][::-1]
                if not group.rows:
                    self._groups.remove(group)
                return batch
            soonest = min(soonest, due - now)
        return soonest

    def finished(self, rows: list[Row], seconds: float, calls_in_hand: int, now: float) -> None:
        size = self._size(rows)
        self._cost.observe(seconds, size)
        self._largest = max(self._largest, size)
        self._last_rows = len(rows)
        self._crowd, self._last_result = calls_in_hand, now
        self._fitted += size > self._memory_cap / 2
        if self._fitted >= FULL_BATCHES_TO_REGROW:  # the memory may have been short only for a while
            self._memory_cap, self._fitted = math.ceil(self._memory_cap * 1.25), 0

    def out_of_memory(self, rows: list[Row]) -> None:
        self._memory_cap, self._fitted = min(self._memory_cap, self._size(rows) // 2), 0

    def _size(self, rows: list[Row]) -> int:
        return self._batching.filled(len(rows)) * max(row.length for row in rows)

    def _size_limit(self) -> float:
        limit = min(self._memory_cap, self._batching.max_padded or math.inf)
        if self._batching.target_latency_ms and (rate := self._cost.rates[0]):
            for seconds in (self._batching.target_latency_ms / 2e3, self._batching.target_latency_ms / 1e3):
                if (size := (seconds - self._cost.fixed) / rate) >= 1:
                    return min(limit, size if self._cost.shapes > 1 else 2 * size)  # try another size, to learn
        return limit  # a target that no batch can meet is no reason to be slower still

    def _size_within(self, seconds: float) -> float:
        """The size of a batch that takes no longer than this. While little is known of the cost, sizes only double."""
        if seconds == math.inf:
            return math.inf
        known_range = 2 * self._largest
        rate = self._cost.rates[0]
        if not rate or (self._cost.shapes == 1 and self._last_rows == 1):  # one row's cost could all be fixed
            return known_range
        # Where the fixed cost takes most of the time, still smaller batches would gain little and cost much.
        return min(known_range, max(seconds - self._cost.fixed, seconds / 2) / rate)

    def _due(self, rows: list[Row], limit: float) -> float:
        batching = self._batching
        if len(rows) >= self._most or self._size(rows) >= limit:
            return -math.inf
        if batching.flush_after_ms:
            return rows[-1].arrived + batching.flush_after_ms / 1e3
        # Waiting one gap delays every call that is here, and spares the newcomer a batch of its own.
        calls = len({id(row.call) for row in rows})
        spared = self._cost.fixed if self._cost.shapes > 1 else self._cost.predict(self._size(rows)) / 2
        if calls >= self._crowd or len(self._groups) > 1 or calls * self._gap >= spared:
            return -math.inf
        # A pause of several gaps means that the rest of the crowd is not coming.
        patience = min(4 * self._gap + 1e-3, spared / calls)
        quiet_since = self._last_result if calls == 1 else max(self._last_result, rows[-1].arrived)
        due = min(quiet_since + patience, max(self._last_result, rows[0].arrived) + batching.max_wait_ms / 1e3)
        if batching.target_latency_ms:
            due = min(due, rows[0].arrived + batching.target_latency_ms / 1e3 - self._cost.predict(self._size(rows)))
        return due

    def _choose(self, rows: list[Row], limit: float) -> Sequence[int]:
        if len(rows) == 1:
            return [0]
        most = min(self._most, len(rows))
        filled = np.array([self._batching.filled(count) for count in range(1, most + 1)])
        if not self._batching.length:
            return range(int((filled <= max(limit, filled[0])).sum()))  # fewer rows would be filled up to as many
        # Cut the rows, sorted by length, into the batches that cost least in all. Run the oldest row's.
        order = sorted(range(len(rows)), key=lambda index: rows[index].length)
        rate = self._cost.rates[0]
        overhead = self._cost.fixed / rate if rate and self._cost.shapes > 1 else math.inf
        overhead = min(max(overhead, rows[order[0]].length), 1e12)  # a batch's fixed cost, in units of length
        best, last_batch = np.zeros(len(rows) + 1), [0]
        for end, index in enumerate(order, 1):
            sizes = filled[:end] * rows[index].length
            totals = best[end - 1 :: -1][: len(sizes)] + sizes
            allowed = sizes.searchsorted(max(limit, sizes[0]), "right")
            last_batch.append(int(totals[:allowed].argmin()) + 1)
            best[end] = totals[last_batch[end] - 1] + overhead
        end, oldest = len(rows), order.index(0)
        while end - last_batch[end] > oldest:
            end -= last_batch[end]
        return order[end - last_batch[end] : end]
