"""What is kept of a request once it has ended: a line in the log, and counts in the metrics."""

import logging
import time

from bentobelt.runtime.telemetry.usage import Usage
from bentobelt.serving import logs
from bentobelt.serving.http import metrics
from bentobelt.serving.http.exchange import Exchange

logger = logging.getLogger(__name__)


def record(exchange: Exchange, verb: str, path: str, route: str, logs_it: bool) -> None:
    """`route` is the path as metrics may name it."""
    usage = exchange.usage
    key = exchange.key.name
    tallies = list(usage.tallies.values())
    metrics.REQUESTS.labels(route, exchange.status).inc()
    for tally in tallies:
        metrics.KEY_REQUESTS.labels(key, tally.model, exchange.status).inc()
        if tally.prompt_tokens or tally.output_tokens:
            metrics.KEY_TOKENS.labels(key, tally.model, "prompt").inc(tally.prompt_tokens)
            metrics.KEY_TOKENS.labels(key, tally.model, "output").inc(tally.output_tokens)
    if key and not tallies:
        metrics.KEY_REQUESTS.labels(key, "", exchange.status).inc()
    seconds = time.monotonic() - usage.started
    for model in [tally.model for tally in tallies] or [""]:
        metrics.REQUEST_TIME.labels(route, model).observe(seconds)
    if logs_it and logger.isEnabledFor(logging.INFO):
        _log(exchange, verb, path[:200], 1000 * seconds)


def _log(exchange: Exchange, verb: str, path: str, milliseconds: float) -> None:
    usage = exchange.usage
    key = exchange.key.name
    tallies = list(usage.tallies.values())
    fields = {
        "request_id": exchange.id,
        "method": verb,
        "path": path,
        "status": exchange.status,
        "duration_ms": round(milliseconds, 1),
        "key": key or None,
        "models": [tally.model for tally in tallies],
        "prompt_tokens": sum(tally.prompt_tokens for tally in tallies),
        "output_tokens": sum(tally.output_tokens for tally in tallies),
    }
    parts = [f"{verb} {path!a} {exchange.status} in {milliseconds:.0f} ms"]
    if not exchange.finished:
        parts.append("cut short")
    if key:
        parts.append(f"key {key}")
    logger.info("Request %s: %s", exchange.id, ", ".join(parts + _described(usage)), extra={logs.FIELDS: fields})


def _described(usage: Usage) -> list[str]:
    parts = []
    for tally in list(usage.tallies.values()):
        parts.append(f"model {tally.model!r}")
        if tally.prompt_tokens or tally.output_tokens:
            parts.append(f"tokens {tally.prompt_tokens} in and {tally.output_tokens} out")
    if usage.first_token_seconds is not None:
        parts.append(f"first token after {1000 * usage.first_token_seconds:.0f} ms")
    if usage.finishes:
        parts.append(f"finish {' and '.join(sorted(usage.finishes))}")
    return parts
