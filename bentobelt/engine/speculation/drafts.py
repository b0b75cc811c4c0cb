"""A guess at a sequence's next tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from bentobelt.engine.speculation.chances import Chances


class Source(Enum):
    PREDICTION = auto()
    OWN_TEXT = auto()  # the request's prompt and output
    EARLIER_OUTPUTS = auto()
    DRAFTER = auto()  # a draft model, or a draft head


@dataclass
class Draft:
    """Each token has its kind of guess, and the chance that it comes true along with all before it."""

    source: Source
    tokens: list[int] = field(default_factory=list)
    kinds: list[Hashable] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    @property
    def first_chance(self) -> float:
        return self.chances[0] if self.chances else 0.0

    @property
    def last_chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, kind: Hashable, chance: float) -> None:
        """`chance` is its own, if all before it come true."""
        self.chances.append(self.last_chance * chance)
        self.tokens.append(token)
        self.kinds.append(kind)

    def cut(self, length: int) -> None:
        del self.tokens[length:], self.kinds[length:], self.chances[length:]

    def settle(self, gained: Sequence[int], chances: Chances) -> int:
        """Returns how many came true. Even a draft that was not checked tells of its first token."""
        hits = 0
        for token, kind, actual in zip(self.tokens, self.kinds, gained, strict=False):
            chances.record(kind, token == actual)
            if token != actual:
                break
            hits += 1
        return hits
