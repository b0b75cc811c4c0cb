"""The `batch` command: a bulk job from its flags, with a progress bar and a last word."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import click
from tqdm import tqdm

from bentobelt.cli import senders
from bentobelt.cli.client import Json, message
from bentobelt.errors import InvalidRequest
from bentobelt.generation import bulk

TEXT_TOKENS = 256


@dataclass
class Tally:
    """Counts of requests."""

    total: int
    done_before: int = 0
    failed: int = 0

    def summary(self, out: Path) -> str:
        text = f"{self.total} requests are in {out}, {self.failed} of them errors"
        if self.done_before:
            text += f"; {self.done_before} were done before"
        return text


def run(
    source: Path,
    out: Path,
    url: str | None,
    model: str | None,
    file_format: str | None,
    raw: bool,
    in_flight: int,
    api_key: str | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **settings: Any,
) -> None:
    _check_files(source, out)
    if url:
        _refuse_settings(settings)
        sender = senders.remote(url, api_key, model)
    else:
        sender = senders.local(settings | {"model": model})
    job = _job(source, file_format, raw, model, {"max_tokens": max_tokens, "temperature": temperature, "seed": seed})
    tally = Tally(total=sum(1 for _ in bulk.texts(source)))
    can_resume = out.is_file() or not out.exists()  # and is no device or pipe
    with out.open("a+b" if can_resume else "ab") as file:
        if can_resume:
            lines, tally.done_before, tally.failed = bulk.resume(job, file)
        else:
            lines = job.lines()
        if tally.done_before < tally.total:
            asyncio.run(_send_all(lines, sender, file, in_flight, tally))
    click.echo(tally.summary(out), err=True)
    if tally.failed:
        sys.exit(1)


def _check_files(source: Path, out: Path) -> None:
    if out.exists() and out.samefile(source):
        raise InvalidRequest("the output would overwrite the input")
    if not source.is_file():
        raise InvalidRequest(f"{source} must be a file, since it is read again to resume")


def _refuse_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value is not None:
            raise InvalidRequest(f"--{name.replace('_', '-')} is the server's to set, so it cannot go with --url")


def _job(source: Path, file_format: str | None, raw: bool, model: str | None, body_flags: Json) -> bulk.Job:
    is_jsonl = _is_jsonl(source, file_format)
    route = "/v1/completions" if raw else "/v1/chat/completions"
    defaults = {name: value for name, value in body_flags.items() if value is not None}
    if not is_jsonl:
        defaults = {"max_tokens": TEXT_TOKENS} | defaults
    return bulk.Job(source, is_jsonl, route, defaults, model)


def _is_jsonl(source: Path, file_format: str | None) -> bool:
    if file_format:
        return file_format == "jsonl"
    if source.suffix.lower() in (".jsonl", ".ndjson"):
        return True
    first = next(bulk.texts(source), "")
    return first.startswith("{") and '"body"' in first


async def _send_all(
    lines: Iterator[bulk.Line],
    sender: AbstractAsyncContextManager[bulk.Send],
    out: BinaryIO,
    in_flight: int,
    tally: Tally,
) -> None:
    async with sender as send:
        with tqdm(total=tally.total, initial=tally.done_before, unit="request", disable=None) as bar:

            def count(record: Json) -> None:
                if record["error"] is not None:
                    if tally.failed == 0:
                        bar.write(f"The first error: {message(record)!r}", file=sys.stderr)
                    tally.failed += 1
                bar.update()

            await bulk.run(lines, send, out, in_flight, count)
