"""What is left of one step's tokens and time."""

import math

from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.limits import MAX_PROMPT_LOGITS, MIN_CHUNK
from adaptive_batching.tokens.plan import Work, attention_pairs
from adaptive_batching.tokens.sequence import Sequence

PATCHES_FOR_A_TOKEN = 8  # of an image, as they count against the tokens of a step


class StepBudget:
    def __init__(self, tokens: int, seconds: float, cost: CostModel) -> None:
        self.tokens_left = tokens
        self._seconds_left = seconds - cost.fixed
        self._rates = Work(*cost.rates)  # seconds for one of each
        self._prompt_logits_left = MAX_PROMPT_LOGITS
        self._guaranteed_tokens = MIN_CHUNK  # what prompts get even if no time is left

    def room(self, sequence: Sequence, start: int) -> int:
        """How many of its tokens from `start` on fit in what is left."""
        count = min(len(sequence.tokens) - start, self.tokens_left)
        if sequence.needs_prompt_logits:
            count = min(count, self._prompt_logits_left)
        return int(min(count, max(self._affordable(start), self._guaranteed_tokens)))

    def spend_on_prefill(self, sequence: Sequence, start: int, count: int) -> None:
        self.spend(start, count)
        self._guaranteed_tokens -= count
        if sequence.needs_prompt_logits:
            self._prompt_logits_left -= count

    def spend_on_image(self, wanted: int, cost: CostModel) -> int:
        """Returns how much of this work fits. Until its cost has been seen, a step with a deadline tries a little."""
        (rate,) = cost.rates
        affordable = (self._seconds_left - cost.fixed) / rate if rate else 0
        if self._seconds_left == math.inf:
            affordable = math.inf
        guaranteed = MIN_CHUNK if self._guaranteed_tokens > 0 else 0
        work = int(min(wanted, self.tokens_left * PATCHES_FOR_A_TOKEN, max(affordable, guaranteed)))
        if work > 0:
            self.tokens_left -= work // PATCHES_FOR_A_TOKEN
            self._seconds_left -= cost.predict(work)
            self._guaranteed_tokens = 0
        return max(0, work)

    def allows_whole(self, count: int) -> bool:
        """Tokens that cannot be cut overrun the time, if they are the first that prompts get in this step."""
        return count <= self.tokens_left and self._guaranteed_tokens == MIN_CHUNK

    def end_guarantee(self) -> None:
        """What is added from here on gets only the time that is really left."""
        self._guaranteed_tokens = 0

    def spend(self, start: int, count: int) -> None:
        rates = self._rates
        pairs = attention_pairs(start, start + count)
        self.tokens_left -= count
        self._seconds_left -= rates.logit_rows + rates.tokens * count + rates.attention_pairs * pairs

    def _affordable(self, start: int) -> float:
        """The n for which n tokens from `start` on take the time left: linear * n + quadratic * n * n / 2 seconds."""
        seconds = self._seconds_left - self._rates.logit_rows
        quadratic = self._rates.attention_pairs
        linear = self._rates.tokens + quadratic * (start + 0.5)
        if seconds == math.inf or not linear:
            return math.inf
        if seconds <= 0:
            return 0
        return 2 * seconds / (linear + math.sqrt(linear**2 + 2 * quadratic * seconds))
