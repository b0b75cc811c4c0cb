"""The routes for watching a service: /live, /status, /status/models, /metrics and /health."""

import secrets
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Lifespan

from bentobelt.serving.http.metrics import Gauges
from bentobelt.serving.http.replies import json_response
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.live.pages import live_routes

POLLED = ("/status", "/status/models", "/metrics")  # its other routes for a GET hold no state

NO_ADMIN_KEY = "the server was started without an admin_key"


def observation_app(lifecycle: Lifecycle, lifespan: Lifespan[Starlette]) -> Starlette:
    group = lifecycle.group
    run = secrets.token_hex(8)  # by which a restart shows

    async def status(_: Request) -> Response:
        return json_response(group.status())

    async def models(_: Request) -> Response:
        against = lifecycle.against_changes or (None if lifecycle.settings.admin_key else NO_ADMIN_KEY)
        return json_response({"run": run, "loading": lifecycle.loading, "against_changes": against, **group.listing()})

    def exposition(_: Request) -> Response:
        collectors: list[Any] = [prometheus_client.REGISTRY, Gauges(group.status())]
        text = b"".join(prometheus_client.generate_latest(collector) for collector in collectors)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def health(_: Request) -> Response:
        if lifecycle.ready:
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    views = {"/status": status, "/status/models": models, "/metrics": exposition, "/health": health}
    return Starlette(routes=[*live_routes(), *(Route(path, view) for path, view in views.items())], lifespan=lifespan)
