"""Looking ahead at the cache: how long sequences will run, and how many pages they will hold on the way."""

import bisect
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from adaptive_batching.tokens.cache.manager import Allocation, BlockTable, CacheManager
from adaptive_batching.tokens.cache.windows import first_block, most_blocks
from adaptive_batching.tokens.sequence import Sequence

EDGES = np.append(0, np.geomspace(16, 2**20, 33))  # of the bins of output length
BIN_STARTS = EDGES[:-1]
BIN_ENDS = EDGES[1:]
HORIZON = np.array([0, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096])  # steps from now
DECAY = 1 - 1 / 256  # how much of the history each new output leaves
ENDS_TO_TRUST = 8
FIRST_GUESS = 128  # further tokens, for an open-ended sequence while few outputs have been seen to end
CAUTION = 2.0  # standard deviations of room that are kept


class OutputLengths:
    """The chance that an output ends at each length, estimated as in survival analysis.

    Outputs that still run, or ran into their limit, count as having survived. Without them the short outputs,
    which end first, would make all look short.
    """

    def __init__(self) -> None:
        self._ends = np.zeros(len(BIN_STARTS))
        self._exposure = np.zeros(len(BIN_STARTS))

    @property
    def is_known(self) -> bool:
        return bool(self._ends.sum() >= ENDS_TO_TRUST)

    def record(self, sequence: Sequence) -> None:
        if sequence.min_tokens >= sequence.max_tokens:  # it had no choice
            return
        self._ends *= DECAY
        self._exposure = self._exposure * DECAY + _exposure([sequence])
        if sequence.generated < sequence.max_tokens:
            self._ends[BIN_STARTS[1:].searchsorted(sequence.generated)] += 1

    def cumulative_hazard(self, running: Collection[Sequence]) -> np.ndarray:
        """Minus the log of the chance to reach each edge. A bin with little evidence takes the overall rate."""
        exposure = self._exposure + _exposure(running)
        widths = np.diff(EDGES)
        overall_rate = self._ends.sum() / max(1.0, exposure.sum())
        hazard = widths * (self._ends + overall_rate * widths) / (exposure + widths)
        return np.append(0, np.cumsum(hazard))


def _exposure(sequences: Collection[Sequence]) -> np.ndarray:
    """In each bin, the tokens at which these sequences were free to end."""
    first = np.array([sequence.min_tokens for sequence in sequences], float)[:, None]
    last = np.array([sequence.generated for sequence in sequences], float)[:, None]
    overlaps = np.minimum(last, BIN_ENDS) - np.maximum(first, BIN_STARTS)
    exposure: np.ndarray = overlaps.clip(0).sum(0)
    return exposure


class Holding(NamedTuple):
    """What a sequence holds in one group, beyond the blocks of its window."""

    shared: list[int]  # blocks that others use too
    first_own: int  # the index before which no block counts as its own
    pinned: int  # how many blocks it will pin that nobody else uses


class Outlook(NamedTuple):
    """What the forecast needs to know of a sequence."""

    tokens: int
    generated: int
    min_tokens: int
    last_step: int  # counted from now
    chunk: int  # the most tokens that it will compute in one step
    holdings: list[Holding]  # one for each group


class PageUse(NamedTuple):
    """At each of some future steps."""

    mean: np.ndarray
    variance: np.ndarray


class Forecast:
    """The pages in use at future steps, if every running sequence gains a token a step until it ends."""

    def __init__(self, cache: CacheManager, lengths: OutputLengths, running: Collection[Sequence]) -> None:
        self._cache = cache
        self._hazard = lengths.cumulative_hazard(running)
        self._lengths_are_known = lengths.is_known
        outlooks = [self._outlook(sequence, cache.allocations[sequence], own_references=1) for sequence in running]
        self._running = self._as_array(outlooks)
        self._shared = sum(  # these pages are taken never to be freed
            group.pages * len(set().union(*(outlook.holdings[number].shared for outlook in outlooks)))
            for number, group in enumerate(cache.groups)
        )
        last_steps = np.array([outlook.last_step for outlook in outlooks], int)
        self._steps = np.union1d(HORIZON, last_steps)  # use peaks just before a sequence must end
        self._running_use = self._use(self._running, self._steps)

    def fits(self, sequence: Sequence, prefix: Allocation) -> bool:
        """Whether it can join, with the blocks that it could share."""
        outlook = self._outlook(sequence, prefix, own_references=0)
        steps = np.append(self._steps, outlook.last_step)
        own = self._use(self._as_array([outlook]), steps)
        others_at_its_end = self._use(self._running, steps[-1:])
        mean = own.mean + np.append(self._running_use.mean, others_at_its_end.mean)
        variance = own.variance + np.append(self._running_use.variance, others_at_its_end.variance)
        needed = self._shared + mean + CAUTION * np.sqrt(variance)
        return bool(needed[steps <= outlook.last_step].max() <= self._cache.pool.count)

    def _outlook(self, sequence: Sequence, allocation: Allocation, own_references: int) -> Outlook:
        generated = sequence.generated
        max_tokens = sequence.max_tokens
        if sequence.open_ended and not self._lengths_are_known:
            guess = max(sequence.min_tokens, generated + max(generated, FIRST_GUESS))
            max_tokens = min(max_tokens, guess)
        last_step = max(0, max_tokens - generated - 1)
        chunk = min(self._cache.chunk, max(1, len(sequence.tokens) - allocation.computed))
        holdings = [self._holding(table, own_references) for table in allocation.tables]
        return Outlook(len(sequence.tokens), generated, sequence.min_tokens, last_step, chunk, holdings)

    def _as_array(self, outlooks: list[Outlook]) -> np.ndarray:
        """A row for each: its numbers, and then `first_own` and `pinned` for each group."""
        rows = [[*numbers, *(n for each in holdings for n in each[1:])] for *numbers, holdings in outlooks]
        return np.array(rows, int).reshape(-1, 5 + 2 * len(self._cache.groups))

    def _use(self, outlooks: np.ndarray, steps: np.ndarray) -> PageUse:
        """Arrays below are [sequences, steps]."""
        tokens, generated, min_tokens, last_step, chunk, *holdings = outlooks.T[:, :, None]
        hazard_now = np.interp(np.maximum(generated, min_tokens), EDGES, self._hazard)
        hazard_then = np.interp(np.maximum(generated + steps, min_tokens), EDGES, self._hazard)
        chance_alive = np.where(steps <= last_step, np.exp(hazard_now - hazard_then), 0)
        size = self._cache.block_size
        blocks = (tokens + steps + size - 1) // size
        pages = sum(
            group.pages * np.minimum(blocks - first_own, most_blocks(group.window, chunk, size) + pinned)
            for group, first_own, pinned in zip(self._cache.groups, holdings[::2], holdings[1::2], strict=True)
        )
        return PageUse(
            mean=(chance_alive * pages).sum(0),
            variance=(chance_alive * (1 - chance_alive) * pages**2).sum(0),
        )

    def _holding(self, table: BlockTable, own_references: int) -> Holding:
        """What is shared is a prefix of the table or, with a window, the window at its fork."""
        references = self._cache.pool.references
        if not table.group.window:
            count = bisect.bisect_left(table.blocks, True, key=lambda block: references[block] == own_references)
            return Holding(table.blocks[:count], count, 0)
        size = self._cache.block_size
        start = first_block(table.fork * size, table.group.window, size)
        held = self._cache.fork_window(table)
        if held and len(held) == table.fork - start and references[held[0]] > own_references:
            return Holding(held, table.fork, 0)
        return Holding([], min(start, table.first), table.fork - start)
