"""Log lines for the slow phases of a start. A start that finds all it needs in the cache writes none."""

import logging
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

PERCENT_STEP = 10
QUIET_SECONDS = 2  # between two percentages


class Progress:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._phase: str | None = None
        self._total = 0
        self._done = 0
        self._shown_percent = 0
        self._shown_at = 0.0

    @property
    def has_spoken(self) -> bool:
        return self._phase is not None

    def begin(self, phase: str, total: int = 0) -> None:
        """Says nothing if this phase is under way. With a `total`, `advance` gives percentages of it."""
        if phase == self._phase:
            return
        self._phase = phase
        self._total = total
        self._done = 0
        self._shown_percent = 0
        self._shown_at = self._clock()
        logger.info("%s", phase)

    def advance(self, amount: int) -> None:
        if not self._total:
            return
        self._done += amount
        percent = min(100, 100 * self._done // self._total)
        now = self._clock()
        if percent >= self._shown_percent + PERCENT_STEP and now >= self._shown_at + QUIET_SECONDS:
            self._shown_percent = percent
            self._shown_at = now
            logger.info("%s: %d%%", self._phase, percent)
