"""Showing what the engine does: metrics, figures for the live page, and a line in the log while there is work."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import prometheus_client

from adaptive_batching.tokens.waiting import WaitReason
from bentobelt.engine.messages import Report
from bentobelt.runtime.telemetry.meters import LABELS, OUTPUT_TOKENS, PROMPT_TOKENS, Meter

logger = logging.getLogger(__name__)

LINE_SECONDS = 5
COUNTERS = {"prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS} | {
    name: prometheus_client.Counter(f"bentobelt_{name}", text, LABELS)
    for name, text in {
        "cached_tokens": "Prompt tokens that the prefix cache held",
        "recomputed_tokens": "Tokens computed again after a preemption",
        "draft_tokens": "Guessed tokens that were checked",
        "accepted_draft_tokens": "Guessed tokens that came true",
        "preemptions": "Sequences that had to give up their blocks",
        "forward_seconds": "Time in the model's forward pass",
    }.items()
}


class Monitor:
    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.status: dict[str, Any] = {}
        self._name = name
        self._clock = clock
        self._meter = Meter(name, "step")
        self._batch_size = self._meter.batch_size
        self._counters = {key: counter.labels(name, "step") for key, counter in COUNTERS.items()}
        self._totals: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._period_start = clock()  # of the time that the next line covers
        self._totals_at_period_start = self._totals
        self._idle_since: float | None = -math.inf

    def record(self, report: Report) -> None:
        now = self._clock()
        if self._idle_since is not None and now - self._idle_since > LINE_SECONDS:  # rates leave out a long rest
            self._start_period(now)
        self._observe(report)
        self._count(report)
        stats = report.stats
        reasons = stats.waiting
        self.status = {
            "running": stats.running,
            "waiting": {reason.value: reasons[reason] for reason in WaitReason},
            "batch_size": report.sequences,
            "cache_use": stats.cache_use,
            **self._totals,
        }
        self._idle_since = None if stats.running or reasons else now
        if now - self._period_start >= LINE_SECONDS:
            logger.info("%s: %s", self._name, self._line(now - self._period_start, reasons))
            self._start_period(now)

    def _observe(self, report: Report) -> None:
        meter = self._meter
        for seconds in report.queue_times:
            meter.queue_time.observe(seconds)
        for seconds in report.first_token_times:
            meter.first_item.observe(seconds)
        for seconds in report.gaps:
            meter.gap.observe(seconds)
        for output in report.outputs:
            if output.error:
                meter.error(output.error)
        if report.sequences:
            self._batch_size.observe(report.sequences)

    def _count(self, report: Report) -> None:
        before = self._totals
        scheduled = report.stats.totals
        self._totals = {
            "prompt_tokens": scheduled.prompt,
            "cached_tokens": scheduled.cached,
            "output_tokens": before["output_tokens"] + sum(len(output.tokens) for output in report.outputs),
            "recomputed_tokens": scheduled.recomputed,
            "draft_tokens": scheduled.drafted,
            "accepted_draft_tokens": scheduled.accepted,
            "preemptions": scheduled.preemptions,
            "forward_seconds": before["forward_seconds"] + report.forward_seconds,
        }
        for key, total in self._totals.items():
            if total > before[key]:
                self._counters[key].inc(total - before[key])

    def _start_period(self, now: float) -> None:
        self._period_start = now
        self._totals_at_period_start = self._totals

    def _line(self, seconds: float, reasons: Counter[WaitReason]) -> str:
        gained = {key: total - self._totals_at_period_start[key] for key, total in self._totals.items()}
        waiting = f"waiting {reasons.total()}"
        if reasons:
            by_reason = ", ".join(f"{count} for {reason}" for reason, count in reasons.items())
            waiting += f" ({by_reason})"
        parts = [
            f"prompt {gained['prompt_tokens'] / seconds:.0f} tokens/s",
            f"output {gained['output_tokens'] / seconds:.0f} tokens/s",
            f"running {self.status['running']}",
            waiting,
            f"cache use {self.status['cache_use']:.0%}",
            f"cache hits {gained['cached_tokens'] / max(1, gained['prompt_tokens']):.0%}",
            f"preemptions {gained['preemptions']}",
        ]
        if drafted := gained["draft_tokens"]:
            parts.append(f"drafts accepted {gained['accepted_draft_tokens'] / drafted:.0%} of {drafted}")
        return ", ".join(parts)
