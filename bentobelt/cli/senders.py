"""Where a bulk job's requests go: to a server, or to a model in this process."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from bentobelt.cli.client import Client, Json, Reply, connect
from bentobelt.errors import BentobeltError, InvalidRequest
from bentobelt.generation import bulk

TRIES = 8  # for a server that is away or unwell. One that is merely full is waited for
NO_ANSWER = Reply(status=0, request_id="", body={})
UNWELL = (NO_ANSWER.status, 502, 503, 504)


@asynccontextmanager
async def remote(url: str, api_key: str | None, model: str | None) -> AsyncIterator[bulk.Send]:
    async def send(route: str, body: Json) -> Reply:
        if "completions" in route:
            body = body | {"service_tier": "flex"}
        reply = await _post_patiently(client, route, body)
        if reply.status == 401 or reply.status in UNWELL:
            raise BentobeltError(f"{url} answers {reply.status or 'no more'}. Run the same command again to resume")
        return reply

    async with connect(url, api_key) as client:
        served = await client.models()  # a wrong address, key or model shows at once
        if model and model not in served:
            raise InvalidRequest(f"{url} does not serve {model!r}, only {', '.join(served)}")
        yield send


async def _post_patiently(client: Client, route: str, body: Json) -> Reply:
    """The first reply that trying again would not change, or else the last."""
    failures = 0
    while failures < TRIES:
        try:
            reply = await client.post(route, body)
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
            reply = NO_ANSWER
        if reply.status == 429:
            await asyncio.sleep(1 + _backoff_seconds(failures))
        elif reply.status in UNWELL:
            failures += 1
            await asyncio.sleep(_backoff_seconds(failures))
        else:
            break
    return reply


def _backoff_seconds(failures: int) -> float:
    return 2.0**failures / 4


@asynccontextmanager
async def local(flags: dict[str, Any]) -> AsyncIterator[bulk.Send]:
    """The server's own routes, with no HTTP before them. A job on a server imports none of this."""
    from bentobelt.api.app import post_routes
    from bentobelt.api.directory import Directory
    from bentobelt.cli import project
    from bentobelt.generation.llm import OFFLINE
    from bentobelt.runtime.calls import caller
    from bentobelt.runtime.registry.group import RunnerGroup
    from bentobelt.runtime.runner import served_model_of
    from bentobelt.runtime.telemetry.usage import Usage

    settings = project.export(flags | {"target_gap_ms": flags["target_gap_ms"] or OFFLINE["target_gap_ms"]})
    runners = project.template_runners()
    group = RunnerGroup([served_model_of(runner) for runner in runners], settings)
    routes = {route.path: route for route in post_routes(Directory(runners))}

    async def send(route: str, body: Json) -> Reply:
        if flags["model"]:  # which may be a path, and not what the model is called
            body = body | {"model": settings.name}
        caller.usage.set(Usage())  # by which a request's calls stay with one version of its model
        encoded = json.dumps(body).encode()
        response = await routes[route].answer(encoded)
        while response.status_code == 429:
            await asyncio.sleep(1)
            response = await routes[route].answer(encoded)
        if response.status_code == 503:
            raise BentobeltError("the model has stopped. Run the same command again to resume")
        return Reply(response.status_code, request_id="", body=json.loads(bytes(response.body)))

    group.start()
    try:
        yield send
    finally:
        group.close()
