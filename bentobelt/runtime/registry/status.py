"""What a model's replicas are doing now, as the rows of /status."""

from collections import Counter
from typing import Any

from bentobelt.runtime.registry.served_model import ServedModel

Row = dict[str, Any]


def status_rows(served: ServedModel, is_started: bool) -> list[Row]:
    """A version that still drains is counted in with the one that has replaced it."""
    rows: dict[tuple[int, str], Row] = {}
    for pool in served.pools:
        for index, replica in enumerate(pool.replicas):
            for row in replica.status():
                key = row.get("replica", index), row["method"]
                rows[key] = _joined(rows[key], row) if key in rows else row
    if is_started and not (served.pool or served.is_removed):
        waiting = {"load": served.waiting}
        rows[0, "load"] = {"method": "load", "healthy": not served.failure, "running": 0, "waiting": waiting}
    return [{"runner": served.name, "replica": index, **row} for (index, _), row in rows.items()]


def _joined(newer: Row, older: Row) -> Row:
    joined = older | newer
    for name in newer.keys() & older.keys():
        if name == "waiting":
            waiting: Counter[str] = Counter(newer[name])
            waiting.update(older[name])
            joined[name] = dict(waiting)
        elif name == "cache_use":  # each has a cache of its own
            joined[name] = max(newer[name], older[name])
        elif type(newer[name]) in (int, float) and name not in ("replica", "pid"):
            joined[name] = newer[name] + older[name]
    return joined
