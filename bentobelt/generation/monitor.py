"""Showing what the engine does: metrics, figures for the live page, and a line in the log while there is work."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import prometheus_client

from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.waiting import Hold
from bentobelt.runtime.meters import LABELS, Meter

if TYPE_CHECKING:
    from bentobelt.engine.loop import Report

logger = logging.getLogger(__name__)

LINE_SECONDS = 5
COUNTERS = {
    name: prometheus_client.Counter(f"bentobelt_{name}", text, LABELS)
    for name, text in {
        "prompt_tokens": "Prompt tokens read, from the cache or not",
        "cached_tokens": "Prompt tokens that the prefix cache held",
        "output_tokens": "Tokens generated",
        "recomputed_tokens": "Tokens computed again after a preemption",
        "preemptions": "Sequences that had to give up their blocks",
        "forward_seconds": "Time in the model's forward pass",
    }.items()
}


class Monitor:
    def __init__(self, name: str, scheduler: Scheduler, clock: Callable[[], float] = time.monotonic) -> None:
        self._name, self._scheduler, self._clock = name, scheduler, clock
        self._meter = Meter(name, "step")
        self._counters = {key: counter.labels(name, "step") for key, counter in COUNTERS.items()}
        self._totals: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._last_line = clock(), self._totals
        self._idle_since: float | None = -math.inf
        self.status: dict[str, Any] = {}

    def record(self, report: "Report") -> None:
        meter, scheduler, before = self._meter, self._scheduler, self._totals
        for histogram, times in (
            (meter.queue_time, report.queue_times),
            (meter.first_item, report.first_token_times),
            (meter.gap, report.gaps),
        ):
            for seconds in times:
                histogram.observe(seconds)
        for output in report.outputs:
            if output.error:
                meter.error(output.error)
        if report.sequences:
            meter.batch_size.observe(report.sequences)
        self._totals = {
            "prompt_tokens": scheduler.totals.prompt,
            "cached_tokens": scheduler.totals.cached,
            "output_tokens": before["output_tokens"] + sum(len(output.tokens) for output in report.outputs),
            "recomputed_tokens": scheduler.totals.recomputed,
            "preemptions": scheduler.totals.preemptions,
            "forward_seconds": before["forward_seconds"] + report.forward_seconds,
        }
        for key, total in self._totals.items():
            if total > before[key]:
                self._counters[key].inc(total - before[key])
        reasons = scheduler.waiting.reasons()
        self.status = {
            "running": len(scheduler.running),
            "waiting": {hold.value: reasons[hold] for hold in Hold},
            "batch_size": report.sequences,
            "cache_use": 1 - scheduler.pool.free / scheduler.pool.count,
            **self._totals,
        }
        self._log(reasons, before)

    def _log(self, reasons: Counter[Hold], before: dict[str, float]) -> None:
        now = self._clock()
        if self._idle_since is not None and now - self._idle_since > LINE_SECONDS:  # rates leave out a long rest
            self._last_line = now, before
        self._idle_since = None if self.status["running"] or reasons else now
        since, then = self._last_line
        if now - since >= LINE_SECONDS:
            gained = {key: total - then[key] for key, total in self._totals.items()}
            why = f" ({', '.join(f'{count} for {hold}' for hold, count in reasons.items())})" if reasons else ""
            logger.info(
                "%s: prompt %.0f tokens/s, output %.0f tokens/s, running %d, waiting %d%s, "
                "cache use %.0f%%, cache hits %.0f%%, preemptions %d",
                *(self._name, gained["prompt_tokens"] / (now - since), gained["output_tokens"] / (now - since)),
                *(self.status["running"], reasons.total(), why, 100 * self.status["cache_use"]),
                *(100 * gained["cached_tokens"] / max(1, gained["prompt_tokens"]), gained["preemptions"]),
            )
            self._last_line = now, self._totals
