"""Which lane of the server's process a request takes to a worker."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bentobelt.runtime.declaration import Method

WHOLE = "/whole"  # after a batched method's name: its requests that a worker is to parse and batch
TASK = "/task"
OTHER = "other/routes"  # apps, pages, probes, and questions about tasks
METRICS = "other/metrics"


async def _in_worker(*_: Any) -> None:
    """Each worker has its own function for a lane."""


def is_batched_in_front(method: Method) -> bool:
    """A `ctx` is there only in a worker, and so is the store of tasks."""
    return bool(method.batch) and not method.context_parameter and not (method.api and method.api.is_task)


def request_lane(name: str, method: Method) -> str:
    return name + WHOLE if method.batch else name


def front_lanes(methods: Mapping[str, Method], max_waiting: int) -> dict[str, Method]:
    """Those that are not batched take whole requests."""
    lanes = {OTHER: Method(_in_worker, max_waiting), METRICS: Method(_in_worker, max_waiting)}
    for name, method in methods.items():
        if not method.route:
            continue
        whole = Method(_in_worker, method.concurrency, shares_threads=method.shares_threads)
        if is_batched_in_front(method):
            lanes[name] = method
        if method.batch:  # one batch runs while the next fills
            whole = Method(_in_worker, (method.concurrency + 1) * method.batch.max_size)
        lanes[request_lane(name, method)] = whole
        if method.api and method.api.is_task:
            shares_threads: Any = method.shares_threads and "after_reply"
            lanes[name + TASK] = replace(whole, concurrency=max_waiting, shares_threads=shares_threads)
    return lanes
