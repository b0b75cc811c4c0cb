"""The limits on a step, and the spending of its budget of tokens and time."""

import math
from dataclasses import dataclass

from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.sequence import Sequence

MIN_CHUNK = 16  # prompt tokens that a step carries however late it is
MAX_SCORED = 128  # prompt tokens that get logits in one step, a whole vocabulary each


@dataclass(frozen=True)
class Limits:
    max_running: int = 64
    max_waiting: int = 2048  # beyond max_running, so that a burst can still fill free slots
    step_tokens: int = 512  # at least max_running + MIN_CHUNK
    target_gap: float = math.inf  # seconds between a running stream's tokens
    min_tokens_per_s: float = 0
    fill: int = 0  # hold new sequences until this many wait,
    flush_after: float = 0  # or none has arrived for this many seconds


@dataclass(frozen=True, slots=True)
class Chunk:
    """Compute tokens[start:stop]. A chunk that reaches the last token yields the next."""

    sequence: Sequence
    start: int
    stop: int


def attended(start: int, stop: int) -> float:
    """How many pairs of a query and a key these positions make."""
    return (stop - start) * (start + stop + 1) / 2


def amounts(chunks: list[Chunk]) -> tuple[float, float, float]:
    """What a step's cost is learned from: tokens, attention and sequences."""
    return (
        sum(each.stop - each.start for each in chunks),
        sum(attended(each.start, each.stop) for each in chunks),
        len(chunks),
    )


class Step:
    def __init__(self, tokens: int, seconds: float, cost: CostModel) -> None:
        self.chunks: list[Chunk] = []
        self.tokens_left = tokens
        self._seconds_left = seconds - cost.fixed
        self._per_token, self._per_pair, self._per_sequence = cost.rates
        self._scored_left = MAX_SCORED
        self._owed = MIN_CHUNK

    def room(self, sequence: Sequence, start: int) -> int:
        """How many tokens from `start` on fit in what is left."""
        most = min(len(sequence.tokens) - start, self.tokens_left, self._scored_left if sequence.scoring else math.inf)
        seconds = self._seconds_left - self._per_sequence
        linear = self._per_token + self._per_pair * (start + 0.5)
        if seconds < math.inf and linear:  # solve linear * n + per_pair * n * n / 2 = seconds
            affordable = (
                2 * seconds / (linear + math.sqrt(linear**2 + 2 * self._per_pair * seconds)) if seconds > 0 else 0
            )
            most = min(most, max(affordable, self._owed))
        return int(most)

    def add(self, chunk: Chunk, streaming: bool = False) -> None:
        count = chunk.stop - chunk.start
        self.chunks.append(chunk)
        self.tokens_left -= count
        self._seconds_left -= (
            self._per_sequence + self._per_token * count + self._per_pair * attended(chunk.start, chunk.stop)
        )
        self._scored_left -= count * chunk.sequence.scoring
        self._owed -= 0 if streaming else count

    def drop_minimum(self) -> None:
        """What is added from here on gets only the time that is really left."""
        self._owed = 0
