"""Learning how often guesses come true."""

from collections.abc import Hashable
from dataclasses import dataclass

ENGINE_MEMORY = 200  # trials of one kind, after which the earlier ones fade
ENGINE_TRUST = 8  # how many trials a first belief is worth
SEQUENCE_MEMORY = 24
SEQUENCE_TRUST = 6  # how many of a sequence's own trials the engine's estimate is worth
ENGINE_KEPT_UNTRIED = 0.996  # of a record, in each step. So guesses that never come true are tried in one step of 40
SEQUENCE_KEPT_UNTRIED = 0.7


@dataclass(slots=True)
class _Tally:
    hits: float = 0.0
    trials: float = 0.0


class Tallies:
    """By the kind of guess."""

    def __init__(self, memory: int, trust: int) -> None:
        self._kept = 1 - 1 / memory
        self._trust = trust
        self._tallies: dict[Hashable, _Tally] = {}

    def chance(self, kind: Hashable, belief: float) -> float:
        tally = self._tallies.get(kind)
        if tally is None:
            return belief
        return (tally.hits + self._trust * belief) / (tally.trials + self._trust)

    def record(self, kind: Hashable, is_hit: bool) -> None:
        tally = self._tallies.setdefault(kind, _Tally())
        tally.hits = tally.hits * self._kept + is_hit
        tally.trials = tally.trials * self._kept + 1

    def fade(self, kind: Hashable, kept: float) -> None:
        if tally := self._tallies.get(kind):
            tally.hits *= kept
            tally.trials *= kept


def engine_tallies() -> Tallies:
    return Tallies(ENGINE_MEMORY, ENGINE_TRUST)


class Chances:
    """One sequence's. It starts from what the engine has seen of sequences like it, and soon goes by its own luck."""

    def __init__(self, engine: Tallies) -> None:
        self._engine = engine
        self._own = Tallies(SEQUENCE_MEMORY, SEQUENCE_TRUST)

    def of(self, kind: Hashable, belief: float) -> float:
        """`belief` stands until something is known."""
        return self._own.chance(kind, self._engine.chance(kind, belief))

    def record(self, kind: Hashable, is_hit: bool) -> None:
        self._engine.record(kind, is_hit)
        self._own.record(kind, is_hit)

    def skip(self, kind: Hashable) -> None:
        """No such guess was made in this step. Its record fades, or bad luck would stop all trials for good."""
        self._engine.fade(kind, ENGINE_KEPT_UNTRIED)
        self._own.fade(kind, SEQUENCE_KEPT_UNTRIED)
