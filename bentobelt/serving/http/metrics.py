"""Prometheus metrics of requests and replicas. Labels come from code and settings, never from a request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily

from bentobelt.runtime.telemetry.meters import LABELS, SECONDS

REQUESTS = Counter("bentobelt_requests", "HTTP requests", ("route", "status"))
KEY_REQUESTS = Counter("bentobelt_key_requests", "Requests, by the name of their key", ("key", "model", "status"))
KEY_TOKENS = Counter("bentobelt_key_tokens", "Tokens, by the name of their key", ("key", "model", "kind"))
REQUEST_TIME = Histogram(
    "bentobelt_request_seconds", "From a request's arrival to the end of its reply", ("route", "model"), buckets=SECONDS
)
STAGES = Histogram(
    "bentobelt_stage_seconds", "A pipeline's time in each runner's method", ("route", "stage"), buckets=SECONDS
)

GAUGES = {
    "healthy": "Whether the replica takes calls",
    "running": "Calls or sequences in progress",
    "cache_use": "The share of the KV cache that running sequences hold",
}


class Gauges:
    """A collector over the rows of `RunnerGroup.status`."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._rows = rows

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = (*LABELS, "replica")
        families = {name: GaugeMetricFamily(f"bentobelt_{name}", text, labels=labels) for name, text in GAUGES.items()}
        waiting = GaugeMetricFamily(
            "bentobelt_waiting", "Calls waiting, by what holds them", labels=(*labels, "reason")
        )
        for row in self._rows:
            values = [str(row[label]) for label in labels]
            for name in families.keys() & row.keys():
                families[name].add_metric(values, row[name])
            for reason, count in row["waiting"].items():
                waiting.add_metric([*values, reason], count)
        yield from families.values()
        yield waiting
