"""What one request has used, and what its key may still use."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from bentobelt.errors import RateLimited

MINUTE = 60


class TokenLimit:
    """A bucket that holds a minute's tokens. A request that was let in may overdraw it, and later ones then wait."""

    def __init__(self, tokens_per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._size = tokens_per_minute
        self._clock = clock
        self._lock = threading.Lock()
        self._left = float(tokens_per_minute)
        self._counted_at = clock()

    def admit(self, tokens: int = 0) -> None:
        """Spend them, unless nothing is left."""
        with self._lock:
            self._refill()
            if self._left < 1:
                seconds = math.ceil((1 - self._left) * MINUTE / self._size)
                raise RateLimited(f"this key may use {self._size} tokens a minute: try again in {seconds} s", seconds)
            self._left -= tokens

    def spend(self, tokens: int) -> None:
        with self._lock:
            self._refill()
            self._left = min(self._size, self._left - tokens)  # which are negative if they are given back

    def _refill(self) -> None:
        now = self._clock()
        self._left = min(self._size, self._left + (now - self._counted_at) * self._size / MINUTE)
        self._counted_at = now


@dataclass
class Tally:
    model: str  # the runner's name, or that of its adapter
    prompt_tokens: int = 0
    output_tokens: int = 0


class Usage:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}  # by runner
        self.started = time.monotonic()
        self.first_token_seconds: float | None = None
        self.finishes: set[str] = set()
        self.limit: TokenLimit | None = None
        self._is_admitted = False

    def tally(self, runner: str) -> Tally:
        return self.tallies.get(runner) or self.tallies.setdefault(runner, Tally(runner))

    def admit(self, runner: str, prompt_tokens: int) -> None:
        """Count a prompt before it is read. Only a request's first can raise RateLimited."""
        if self.limit and not self._is_admitted:
            self.limit.admit(prompt_tokens)
            self._is_admitted = True
            self.tally(runner).prompt_tokens += prompt_tokens
        else:
            self.count(runner, prompt_tokens=prompt_tokens)

    def count(self, runner: str, prompt_tokens: int = 0, output_tokens: int = 0) -> None:
        tally = self.tally(runner)
        tally.prompt_tokens += prompt_tokens
        tally.output_tokens += output_tokens
        if output_tokens and self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self.started
        if self.limit:
            self.limit.spend(prompt_tokens + output_tokens)
