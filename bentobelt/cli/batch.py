"""Running a bulk job, in this process or on a server."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import click
from tqdm import tqdm

from bentobelt.cli.client import Json, connect, message
from bentobelt.errors import BentobeltError, InvalidRequest
from bentobelt.generation import bulk

TEXT_TOKENS = 256
TRIES = 8  # for a server that is away or unwell. One that is merely full is waited for


def run(
    source: Path,
    out: Path,
    url: str | None,
    model: str | None,
    kind: str | None,
    raw: bool,
    in_flight: int,
    api_key: str | None,
    **flags: Any,
) -> None:
    if out.exists() and out.samefile(source):
        raise InvalidRequest("the output would overwrite the input")
    if not source.is_file():
        raise InvalidRequest(f"{source} must be a file, since it is read again to resume")
    jsonl = kind == "jsonl" if kind else _looks_like_jsonl(source)
    defaults = {name: value for name in ("max_tokens", "temperature", "seed") if (value := flags.pop(name)) is not None}
    if url and (unused := [name for name, value in flags.items() if value is not None]):
        raise InvalidRequest(f"--{unused[0].replace('_', '-')} is the server's to set, so it cannot go with --url")
    route = "/v1/completions" if raw else "/v1/chat/completions"
    job = bulk.Job(source, jsonl, route, defaults if jsonl else {"max_tokens": TEXT_TOKENS} | defaults, model)
    total = sum(1 for _ in bulk.texts(source))
    can_resume = out.is_file() or not out.exists()  # and is no device or pipe
    with out.open("a+b" if can_resume else "ab") as file:
        lines, done, failed = bulk.resume(job, file) if can_resume else (job.lines(), 0, 0)

        async def work() -> None:
            async with _remote(url, api_key, model) if url else _local(flags | {"model": model}) as send:
                with tqdm(total=total, initial=done, unit="request", disable=None) as bar:

                    def count(record: Json) -> None:
                        nonlocal failed
                        if record["error"] is not None and not failed:
                            bar.write(f"The first error: {message(record)!r}", file=sys.stderr)
                        failed += record["error"] is not None
                        bar.update()

                    await bulk.run(lines, send, file, in_flight, count)

        if done < total:
            asyncio.run(work())
    click.echo(
        f"{total} requests are in {out}, {failed} of them errors" + (f"; {done} were done before" if done else ""),
        err=True,
    )
    if 0 < total == failed:
        sys.exit(1)


def _looks_like_jsonl(source: Path) -> bool:
    first = next(bulk.texts(source), "")
    return source.suffix.lower() in (".jsonl", ".ndjson") or (first.startswith("{") and '"body"' in first)


@asynccontextmanager
async def _remote(url: str, api_key: str | None, model: str | None) -> AsyncIterator[bulk.Send]:
    async def send(route: str, body: Json) -> tuple[int, str, Json]:
        body = body | ({"service_tier": "flex"} if "completions" in route else {})
        failures, status = 0, 0
        while failures < TRIES:
            status = 0
            with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                status, request_id, reply = await client.post(route, body)
            if status == 401:
                break
            if status not in (0, 429, 502, 503, 504):
                return status, request_id, reply
            failures += status != 429
            await asyncio.sleep(2**failures / 4 + (status == 429))
        raise BentobeltError(f"{url} answers {status or 'no more'}. Run the same command again to resume")

    async with connect(url, api_key) as client:
        served = await client.models()  # a wrong address, key or model shows at once
        if model and model not in served:
            raise InvalidRequest(f"{url} does not serve {model!r}, only {', '.join(served)}")
        yield send


@asynccontextmanager
async def _local(flags: dict[str, Any]) -> AsyncIterator[bulk.Send]:
    from bentobelt.api.app import endpoints
    from bentobelt.cli import project
    from bentobelt.generation.llm import OFFLINE
    from bentobelt.runtime.group import RunnerGroup

    settings = project.export(flags | {"target_gap_ms": flags["target_gap_ms"] or OFFLINE["target_gap_ms"]})
    group = RunnerGroup(project.template_runners(), settings)
    routes = {endpoint.path: endpoint for endpoint in endpoints(group.runners)}

    async def send(route: str, body: Json) -> tuple[int, str, Json]:
        encoded = json.dumps(body | ({"model": settings.name} if flags["model"] else {})).encode()
        while (reply := await routes[route].answer(encoded)).status_code == 429:
            await asyncio.sleep(1)
        if reply.status_code == 503:
            raise BentobeltError("the model has stopped. Run the same command again to resume")
        return reply.status_code, "", json.loads(bytes(reply.body))

    group.start()
    try:
        yield send
    finally:
        group.close()
