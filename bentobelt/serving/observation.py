"""The routes for watching a service: /live, /status, /metrics and /health."""

from importlib.resources import files
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import Lifespan

from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.metrics import Gauges
from bentobelt.serving.replies import json_response

PAGES = ("/live", "/health")  # which hold no state
POLLED = ("/status", "/metrics")
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


def observation_app(lifecycle: Lifecycle, lifespan: Lifespan[Starlette]) -> Starlette:
    group = lifecycle.group
    page = files(__package__).joinpath("live.html").read_text("utf-8")

    async def live(_: Request) -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": PAGE_POLICY})

    async def status(_: Request) -> Response:
        return json_response(group.status())

    def exposition(_: Request) -> Response:
        collectors: list[Any] = [prometheus_client.REGISTRY, Gauges(group.status())]
        text = b"".join(prometheus_client.generate_latest(collector) for collector in collectors)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def health(_: Request) -> Response:
        if lifecycle.ready:
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    routes = [Route("/live", live), Route("/status", status), Route("/metrics", exposition), Route("/health", health)]
    return Starlette(routes=routes, lifespan=lifespan)
