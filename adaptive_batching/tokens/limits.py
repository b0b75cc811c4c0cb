"""The limits that the scheduler keeps to."""

import math
from dataclasses import dataclass

MIN_CHUNK = 16  # prompt tokens that a step carries however late it is
MAX_PROMPT_LOGITS = 128  # prompt tokens that get logits in one step, a whole vocabulary each


@dataclass(frozen=True)
class Limits:
    max_running: int = 64
    max_waiting: int = 2048  # beyond max_running, so that a burst can still fill free slots
    step_tokens: int = 512  # at least max_running + MIN_CHUNK
    target_gap: float = math.inf  # seconds between a running stream's tokens
    min_tokens_per_s: float = 0
    fill: int = 0  # hold new sequences until this many wait,
    flush_after: float = 0  # or none has arrived for this many seconds

    @property
    def max_sequences(self) -> int:
        return self.max_running + self.max_waiting
