"""Prometheus metrics for every Runnable. Labels come from code and settings, never from a request."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from prometheus_client import Counter, Histogram

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
LABELS = ("runner", "method")

QUEUE_TIME = Histogram(
    "bentobelt_queue_seconds", "From a call's arrival until work on it starts", LABELS, buckets=SECONDS
)
FIRST_ITEM = Histogram(
    "bentobelt_first_token_seconds", "From a stream's arrival until its first token or item", LABELS, buckets=SECONDS
)
GAP = Histogram("bentobelt_token_gap_seconds", "Between a stream's tokens or items", LABELS, buckets=SECONDS)
BATCH_SIZE = Histogram(
    "bentobelt_batch_size", "Rows in a batch, or sequences in a step", LABELS, buckets=[2**each for each in range(11)]
)
PROMPT_TOKENS = Counter("bentobelt_prompt_tokens", "Tokens of input read, from the cache or not", LABELS)
OUTPUT_TOKENS = Counter("bentobelt_output_tokens", "Tokens generated", LABELS)
ERRORS = Counter("bentobelt_errors", "Calls that were refused or failed", (*LABELS, "code"))
TOTALS = {  # by the name of a sample
    "bentobelt_prompt_tokens_total": "prompt_tokens",
    "bentobelt_output_tokens_total": "output_tokens",
    "bentobelt_batch_size_count": "batches",
    "bentobelt_batch_size_sum": "batched_rows",
}


def totals() -> dict[str, dict[str, float]]:
    """By runner, over all its methods and versions. A runner has only those that it counts."""
    found: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for metric in (PROMPT_TOKENS, OUTPUT_TOKENS, BATCH_SIZE):
        for family in metric.collect():
            for sample in family.samples:
                if sample.name in TOTALS:
                    found[sample.labels["runner"]][TOTALS[sample.name]] += sample.value
    return found


class Meter:
    """One method's metrics. Those that not every method has appear when they are first asked for."""

    def __init__(self, runner: str, method: str, is_timed: bool = True) -> None:
        self._is_timed = is_timed
        self._runner = runner
        self._method = method
        self.queue_time = QUEUE_TIME.labels(runner, method)
        self.first_item = FIRST_ITEM.labels(runner, method)
        self.gap = GAP.labels(runner, method)

    @cached_property
    def batch_size(self) -> Histogram:
        return BATCH_SIZE.labels(self._runner, self._method)

    @cached_property
    def prompt_tokens(self) -> Counter:
        return PROMPT_TOKENS.labels(self._runner, self._method)

    @cached_property
    def output_tokens(self) -> Counter:
        return OUTPUT_TOKENS.labels(self._runner, self._method)

    def began(self, arrived: float) -> None:
        if self._is_timed:
            self.queue_time.observe(time.monotonic() - arrived)

    def item_timer(self, arrived: float) -> Callable[[], None]:
        """To be called at each item of one stream."""
        histogram = self.first_item
        last = arrived

        def tick() -> None:
            nonlocal histogram, last
            now = time.monotonic()
            if self._is_timed:
                histogram.observe(now - last)
            histogram = self.gap
            last = now

        return tick

    def error(self, error: BaseException) -> None:
        code = getattr(type(error), "code", None)  # of the class: an instance's could come from a request
        if not isinstance(code, str):
            code = "internal_error"
        ERRORS.labels(self._runner, self._method, code).inc()
