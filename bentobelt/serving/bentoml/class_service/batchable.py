"""What BentoML's batcher does beside batching: its metric, and giving a batch one caller's `ctx`."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from dataclasses import replace
from typing import Any

import bentoml
from prometheus_client import Histogram

from bentobelt.runtime.declaration import Method
from bentobelt.serving.http import exchange as exchanges

LABELS = ("runner_name", "worker_index", "method_name", "service_version", "service_name")
# They differ between the requests of one caller.
PER_REQUEST = {"content-length", "content-type", "traceparent", "tracestate", "x-request-id", "x-amzn-trace-id"}


class BatchSizes:
    """BentoML's histogram of the calls in a batch. It reaches /metrics by the files that all processes write to."""

    def __init__(self, service: str, methods: Sequence[Method]) -> None:
        self._service = service
        self._largest = max((each.batch.max_size for each in methods if each.batch), default=1)

    def observe(self, method_name: str, calls: int) -> None:
        server = bentoml.server_context
        labels = (self._service, server.worker_index, method_name, server.bento_version, server.bento_name)
        self._histogram.labels(*labels).observe(calls)

    @functools.cached_property
    def _histogram(self) -> Histogram:
        buckets = [*(2**each for each in range((self._largest - 1).bit_length())), self._largest]
        name = "bentoml_service_adaptive_batch_size"
        return Histogram(name, "Service adaptive batch size", LABELS, buckets=buckets, registry=None)


def as_under_bentoml(name: str, method: Method, sizes: BatchSizes) -> Method:
    takes_context = method.context_parameter is not None

    @contextmanager
    def around(calls: Sequence[Context]) -> Iterator[None]:
        sizes.observe(name, len(calls))
        yield
        if takes_context and len(calls) > 1:
            _share_reply(*calls)

    shares_context = takes_context and method.api and method.api.batchable
    return replace(method, around_batch=around, batch_key=_caller if shares_context else None)


def _caller() -> Any:
    """Calls share a `ctx` only if it would tell the same of each."""
    request = bentoml.Context().request
    headers = [(name, value) for name, value in request.headers.items() if name not in PER_REQUEST]
    return sorted(headers), request.url.query, request.client and request.client.host


def _share_reply(first: Context, *others: Context) -> None:
    """The others get its status and headers. Its `temp_dir`, where their results may be, stays until they are sent."""
    response = _response_in(first)
    for other in others:
        own = _response_in(other)
        own.status_code = response.status_code
        own.metadata.update({name: value for name, value in response.metadata.items() if name != "set-cookie"})
    replies = [exchange.is_replied for other in others if (exchange := other.get(exchanges.current))]
    if background := getattr(response, "background", None):  # which is gone if its caller has had a reply
        background.add_task(_wait_for, replies)


def _response_in(context: Context) -> Any:
    return context.copy().run(lambda: bentoml.Context().response)


async def _wait_for(events: Sequence[asyncio.Event]) -> None:
    for event in events:
        await event.wait()
