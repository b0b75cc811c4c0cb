"""Which rows form the next batch, and whether to wait for more. Plain data in, a plan out."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from adaptive_batching.cost import CostModel
from adaptive_batching.equality import same

LOOKAHEAD = 256  # the oldest rows, among which similar lengths are sought
LARGE_BATCHES_TO_REGROW = 200  # after running out of memory
MAX_OVERHEAD = 1e12
AT_ONCE = -math.inf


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
    retry: run a batch that fails again in halves, to find the call at fault. If False, no row is run twice.
    keep_order: give the function a call's rows together and in order. A call over max_size runs piece after piece.
    """

    max_size: int = 32
    max_wait_ms: float = 10
    target_latency_ms: float | None = None
    length: Callable[[Any], int] | None = None
    max_padded: int | None = None
    sizes: Sequence[int] = ()
    flush_after_ms: float | None = None
    retry: bool = True
    keep_order: bool = False

    def __post_init__(self) -> None:
        for name in ("max_size", "target_latency_ms", "max_padded", "flush_after_ms"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}")
        if not self.max_wait_ms >= 0:
            raise ValueError(f"max_wait_ms must be 0 or more, not {self.max_wait_ms}")
        if self.max_padded and not self.length:
            raise ValueError("max_padded needs a length function")
        if not all(0 < size <= self.max_size for size in self.sizes):
            raise ValueError(f"sizes must be between 1 and max_size ({self.max_size}), not {self.sizes}")

    @property
    def max_rows(self) -> int:
        return max(self.sizes, default=self.max_size)

    def filled(self, rows: int) -> int:
        """How many rows the function is given for this many real ones."""
        return min((size for size in self.sizes if size >= rows), default=rows)


class Row(NamedTuple):
    call: Any
    place: int  # within its call
    length: int
    arrived: float


@dataclass(eq=False)
class _Group:
    """Rows that may share a batch, oldest first."""

    key: Any
    rows: list[Row] = field(default_factory=list)


class Policy:
    """A batch's cost is learned from its *area*: its rows, with any filling, times the longest one's length."""

    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._max_rows = batching.max_rows
        self._max_wait = batching.max_wait_ms / 1000
        self._groups: list[_Group] = []
        self._pieces: dict[Any, tuple[Any, Iterator[list[Row]]]] = {}  # by call, its key and those yet to be queued
        self._cost = CostModel(1)
        self._area_that_fits = math.inf  # in memory
        self._large_batches_since_cut = 0
        self._largest_area = 0  # of the batches that have run
        self._last_batch_rows = 0
        self._arrival_gap = 0.0  # the mean time from the last arrival or result to the next arrival
        self._expected_calls = 0  # those that were in hand when the last batch ended
        self._last_arrival = -math.inf
        self._last_result = -math.inf

    def add(self, call: Any, key: Any, lengths: Sequence[int], now: float) -> None:
        """Its rows may share a batch with those of calls that have the same key."""
        gap = min(now - max(self._last_arrival, self._last_result), 2 * self._max_wait)
        self._arrival_gap += 0.1 * (gap - self._arrival_gap)
        self._last_arrival = now
        rows = [Row(call, place, max(1, length), now) for place, length in enumerate(lengths)]
        if self._batching.keep_order and len(rows) > self._max_rows:
            starts = range(0, len(rows), self._max_rows)
            self._pieces[call] = key, (rows[start : start + self._max_rows] for start in starts)
            self.queue_next_piece(call, now)
        else:
            self._enqueue(key, rows)

    def queue_next_piece(self, call: Any, now: float) -> None:
        """Under `keep_order`, once the piece before has run."""
        if call in self._pieces:
            key, pieces = self._pieces[call]
            if piece := next(pieces, None):
                self._enqueue(key, [row._replace(arrived=now) for row in piece])
            else:
                del self._pieces[call]

    def remove(self, call: Any) -> None:
        self._pieces.pop(call, None)
        for group in self._groups:
            group.rows = [row for row in group.rows if row.call is not call]
        self._groups = [group for group in self._groups if group.rows]

    def plan(self, now: float, max_seconds: float = math.inf) -> list[Row] | float:
        """Take the rows to run now, or say how many seconds to wait. The oldest ready row is always among them."""
        max_area = min(
            self._area_that_fits,
            self._batching.max_padded or math.inf,
            self._area_for_latency(),
            self._area_within(max_seconds),
        )
        wait = math.inf
        for group in sorted(self._groups, key=lambda group: group.rows[0].arrived):
            due = self._due(group.rows, max_area)
            if due <= now:
                return self._take(group, max_area)
            wait = min(wait, due - now)
        return wait

    def finished(self, rows: list[Row], seconds: float, calls_in_hand: int, now: float) -> None:
        area = self._area(rows)
        self._cost.observe(seconds, area)
        self._largest_area = max(self._largest_area, area)
        self._last_batch_rows = len(rows)
        self._expected_calls = calls_in_hand
        self._last_result = now
        if area > self._area_that_fits / 2:
            self._large_batches_since_cut += 1
        if self._large_batches_since_cut >= LARGE_BATCHES_TO_REGROW:  # memory may have been short only for a while
            self._area_that_fits = math.ceil(self._area_that_fits * 1.25)
            self._large_batches_since_cut = 0

    def out_of_memory(self, rows: list[Row]) -> None:
        self._area_that_fits = min(self._area_that_fits, self._area(rows) // 2)
        self._large_batches_since_cut = 0

    @property
    def _knows_fixed_cost(self) -> bool:
        return self._cost.shapes > 1

    def _enqueue(self, key: Any, rows: list[Row]) -> None:
        group = next((group for group in self._groups if same(group.key, key)), None)
        if group is None:
            group = _Group(key)
            self._groups.append(group)
        group.rows += rows

    def _area(self, rows: list[Row]) -> int:
        return self._batching.filled(len(rows)) * max(row.length for row in rows)

    def _area_for_latency(self) -> float:
        """For half the target, since a call may wait out one batch and run in the next. Failing that, for all of it."""
        (rate,) = self._cost.rates
        if not self._batching.target_latency_ms or not rate:
            return math.inf
        target = self._batching.target_latency_ms / 1000
        for seconds in (target / 2, target):
            area = (seconds - self._cost.fixed) / rate
            if area >= 1:
                return area if self._knows_fixed_cost else 2 * area  # try another size, to learn
        return math.inf  # a target that no batch can meet is no reason to be slower still

    def _area_within(self, seconds: float) -> float:
        """Of a batch that takes no longer than this. While little is known of the cost, areas only double."""
        if seconds == math.inf:
            return math.inf
        known_range = 2 * self._largest_area
        (rate,) = self._cost.rates
        if not rate or (not self._knows_fixed_cost and self._last_batch_rows == 1):  # one row's cost may all be fixed
            return known_range
        # Where the fixed cost takes most of the time, still smaller batches would gain little and cost much.
        return min(known_range, max(seconds - self._cost.fixed, seconds / 2) / rate)

    def _due(self, rows: list[Row], max_area: float) -> float:
        """When these rows are to run, if no more come."""
        if len(rows) >= self._max_rows or self._area(rows) >= max_area:
            return AT_ONCE
        if self._batching.flush_after_ms:
            return rows[-1].arrived + self._batching.flush_after_ms / 1000
        calls = len({id(row.call) for row in rows})
        run_seconds = self._cost.predict(self._area(rows))
        # Waiting one gap delays every call that is here, and spares the newcomer a batch of its own.
        spared = self._cost.fixed if self._knows_fixed_cost else run_seconds / 2
        if calls >= self._expected_calls or len(self._groups) > 1 or calls * self._arrival_gap >= spared:
            return AT_ONCE
        # A pause of several gaps means that the others are not coming.
        patience = min(4 * self._arrival_gap + 0.001, spared / calls)
        quiet_since = self._last_result if calls == 1 else max(self._last_result, rows[-1].arrived)
        idle_since = max(self._last_result, rows[0].arrived)
        due = min(quiet_since + patience, idle_since + self._max_wait)
        if self._batching.target_latency_ms:
            due = min(due, rows[0].arrived + self._batching.target_latency_ms / 1000 - run_seconds)
        return due

    def _take(self, group: _Group, max_area: float) -> list[Row]:
        candidates = self._units(group.rows, max(LOOKAHEAD, self._max_rows))
        chosen = set(self._choose(candidates, max_area))
        left = [row for index, unit in enumerate(candidates) if index not in chosen for row in unit]
        group.rows[: sum(map(len, candidates))] = left
        if not group.rows:
            self._groups.remove(group)
        return [row for index in sorted(chosen) for row in candidates[index]]

    def _units(self, rows: list[Row], count: int) -> list[list[Row]]:
        """The oldest `count` of what cannot be split: rows, or under `keep_order` the rows of a call."""
        if not self._batching.keep_order:
            return [[row] for row in rows[:count]]
        by_call = itertools.groupby(rows, lambda row: id(row.call))
        return [list(own) for _, own in itertools.islice(by_call, count)]

    def _choose(self, units: list[list[Row]], max_area: float) -> Sequence[int]:
        """The indices of the units for the next batch."""
        if len(units) == 1:
            return [0]
        sizes = np.array([len(unit) for unit in units])
        most_rows = min(self._max_rows, int(sizes.sum()))
        filled = np.array([self._batching.filled(count) for count in range(most_rows + 1)])
        if not self._batching.length:
            counts = sizes.cumsum()
            return range(_counts_within(filled[counts[counts <= most_rows]], max_area))
        longest = [max(row.length for row in unit) for unit in units]
        order = sorted(range(len(units)), key=longest.__getitem__)
        lengths = [longest[index] for index in order]
        batches = _cheapest_batches(lengths, sizes[order], filled, max_area, self._overhead(shortest=lengths[0]))
        oldest = order.index(0)
        return next(order[batch.start : batch.stop] for batch in batches if oldest in batch)

    def _overhead(self, shortest: int) -> float:
        """A batch's fixed cost, as an area. While it is unknown, batches are as few as can be."""
        (rate,) = self._cost.rates
        if not rate or not self._knows_fixed_cost:
            return MAX_OVERHEAD
        return min(max(self._cost.fixed / rate, shortest), MAX_OVERHEAD)


def _counts_within(areas: np.ndarray, max_area: float) -> int:
    """How many units fit, given the area of one, of two, and so on. The least area always does."""
    return int(areas.searchsorted(max(max_area, areas[0]), "right"))


def _cheapest_batches(
    lengths: list[int], sizes: np.ndarray, filled: np.ndarray, max_area: float, overhead: float
) -> list[range]:
    """Cut units of these rising lengths, and these numbers of rows, into the batches that cost least in all.

    n rows are filled up to `filled[n]`, and no batch has more than that allows for.
    """
    rows_before = np.concatenate([[0], sizes.cumsum()])
    earliest_starts = rows_before.searchsorted(rows_before - (len(filled) - 1)).tolist()
    least_cost = np.zeros(len(lengths) + 1)  # of the first i units
    last_count = [0]  # the units in the last batch, when the first i units cost least
    for end, longest in enumerate(lengths, 1):
        counts = rows_before[end] - rows_before[earliest_starts[end] : end][::-1]
        areas = filled[counts] * longest
        areas = areas[: _counts_within(areas, max_area)]
        costs_before = least_cost[end - len(areas) : end][::-1]
        costs = costs_before + areas
        last_count.append(int(costs.argmin()) + 1)
        least_cost[end] = costs.min() + overhead
    batches = []
    end = len(lengths)
    while end:
        batches.append(range(end - last_count[end], end))
        end -= last_count[end]
    return batches
