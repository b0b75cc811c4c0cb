"""Looking ahead at the cache: how long sequences will run, and how many blocks they will hold on the way."""

import bisect
from collections.abc import Collection

import numpy as np

from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.sequence import Sequence

EDGES = np.append(0, np.geomspace(16, 2**20, 33))  # of the bins of output length
HORIZON = np.array([0, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096])
MEMORY = 1 - 1 / 256  # how much of the history each new output leaves
FIRST_GUESS = 128  # further tokens, for an open-ended sequence while few outputs have been seen to end
CAUTION = 2.0  # standard deviations of room that are kept


def _exposure(sequences: Collection[Sequence]) -> np.ndarray:
    """In each bin, the tokens at which these sequences were free to end."""
    spans = np.array([(each.least, each.generated) for each in sequences], float).reshape(-1, 2)
    exposure: np.ndarray = (np.minimum(spans[:, 1:], EDGES[1:]) - np.maximum(spans[:, :1], EDGES[:-1])).clip(0).sum(0)
    return exposure


class Lengths:
    """The chance that an output ends at each length.

    Outputs that still run, or ran into their limit, count as having survived. Without them the short outputs,
    which end first, would make all look short.
    """

    def __init__(self) -> None:
        self._ends, self._exposure = np.zeros(len(EDGES) - 1), np.zeros(len(EDGES) - 1)

    @property
    def known(self) -> bool:
        return bool(self._ends.sum() >= 8)

    def record(self, sequence: Sequence) -> None:
        if sequence.least < sequence.most:
            self._ends *= MEMORY
            self._exposure = self._exposure * MEMORY + _exposure([sequence])
            self._ends[EDGES[1:-1].searchsorted(sequence.generated)] += sequence.generated < sequence.most

    def hazard(self, running: Collection[Sequence]) -> np.ndarray:
        """Minus the log of the chance to reach each edge. A bin with little evidence takes the overall rate."""
        exposure, widths = self._exposure + _exposure(running), np.diff(EDGES)
        overall = self._ends.sum() / max(1.0, exposure.sum())
        return np.append(0, np.cumsum(widths * (self._ends + overall * widths) / (exposure + widths)))


class Forecast:
    """The blocks in use at future steps, if every running sequence gains a token a step until it ends."""

    def __init__(self, pool: BlockPool, lengths: Lengths, running: Collection[Sequence]) -> None:
        self._pool, self._hazard, self._known = pool, lengths.hazard(running), lengths.known
        self._running = np.array([self._describe(each, self._shared(each)) for each in running], int).reshape(-1, 5)
        own = sum(len(each.blocks) for each in running) - self._running[:, 4].sum()
        self._kept = pool.count - pool.free - own  # shared blocks are taken never to be freed
        self._steps = np.union1d(HORIZON, self._running[:, 3])  # use peaks just before a sequence must end
        self._use = self._moments(self._running, self._steps)

    def fits(self, sequence: Sequence, borrowed: int) -> bool:
        """Whether it can join, when `borrowed` of its blocks are in use already."""
        own = np.array([self._describe(sequence, borrowed)])
        steps = np.append(self._steps, own[0, 3])
        mean, variance = np.hstack([self._use, self._moments(self._running, steps[-1:])]) + self._moments(own, steps)
        return bool((self._kept + mean + CAUTION * np.sqrt(variance))[steps <= own[0, 3]].max() <= self._pool.count)

    def _describe(self, sequence: Sequence, shared: int) -> tuple[int, int, int, int, int]:
        most = sequence.most
        if sequence.open_ended and not self._known:
            most = min(most, max(sequence.least, sequence.generated + max(sequence.generated, FIRST_GUESS)))
        return len(sequence.tokens), sequence.generated, sequence.least, max(0, most - sequence.generated - 1), shared

    def _moments(self, described: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The mean and variance of the blocks that these sequences hold at each step."""
        tokens, generated, least, last_step, shared = described.T[:, :, None]
        now, then = (np.interp(np.maximum(generated + ahead, least), EDGES, self._hazard) for ahead in (0, steps))
        alive = np.exp(now - then) * (steps <= last_step)
        blocks = -((tokens + steps) // -self._pool.size) - shared
        return np.array([(alive * blocks).sum(0), (alive * (1 - alive) * blocks**2).sum(0)])

    def _shared(self, sequence: Sequence) -> int:
        return bisect.bisect_left(sequence.blocks, True, key=lambda block: self._pool.references[block] == 1)
