"""The small share that keeps bulk work from starving."""

from collections.abc import Collection

from adaptive_batching.tokens.limits import MIN_CHUNK
from adaptive_batching.tokens.sequence import Sequence, Tier
from adaptive_batching.tokens.waiting import Waiting

SHARE = 1 / 16  # of the live tokens: what bulk work gets even when nothing is left
MAX_OWED = 4 * MIN_CHUNK
MAX_OVERDRAWN = 64 * MIN_CHUNK


class BulkShare:
    """Once bulk work is owed a chunk of tokens, one of its sequences is promoted, and runs to its end as if live."""

    def __init__(self) -> None:
        self._promoted: Sequence | None = None
        self._owed = 0.0

    @property
    def needs_a_sequence(self) -> bool:
        """It is owed tokens, and none of its sequences is running to take them."""
        return self._owed >= MIN_CHUNK and self._promoted is None

    def yields(self, sequence: Sequence) -> bool:
        """Whether it gets only what is left, and gives up its place to a live one."""
        return sequence.tier is Tier.BULK and sequence is not self._promoted

    def promote(self, sequence: Sequence) -> None:
        self._promoted = sequence

    def pass_on(self, parent: Sequence, child: Sequence) -> None:
        if self._promoted is parent:
            self._promoted = child

    def charge(self, tier: Tier, tokens: int) -> None:
        if tier is Tier.BULK:
            self._owed -= tokens
        else:
            self._owed += tokens * SHARE

    def review(self, running: Collection[Sequence], waiting: Waiting) -> None:
        """Before each step: settle what is owed, and replace a promoted sequence that has gone."""
        running_bulk = [sequence for sequence in running if sequence.tier is Tier.BULK]
        has_bulk = running_bulk or waiting.candidates(Tier.BULK)
        if has_bulk and (len(running_bulk) < len(running) or waiting.candidates(Tier.LIVE)):
            self._owed = min(max(self._owed, -MAX_OVERDRAWN), MAX_OWED)
        else:
            self._owed = 0  # the tiers are not competing
        if self._promoted not in running:
            self._promoted = None
            if running_bulk and self.needs_a_sequence:
                self._promoted = running_bulk[0]
