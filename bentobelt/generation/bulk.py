"""Bulk jobs: a file of requests in, a file of results out, in the same order, resumable after a kill.

The output is its own checkpoint. Each record's id is a digest of its line's number and request, so a rerun
can tell how far it got, and that it is the same job.
"""

import asyncio
import fcntl
import hashlib
import itertools
import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from bentobelt.errors import InvalidRequest
from bentobelt.textfiles import is_text, open_text

Json = dict[str, Any]
# From a route and a body, to a status, a request id and a body.
Send = Callable[[str, Json], Awaitable[tuple[int, str, Json]]]

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank")
MAX_LINE = 16 * 2**20  # characters
WINDOW = 4  # times the concurrency: lines that may be done before an earlier one is, and so be lost to a kill


@dataclass(frozen=True)
class Line:
    number: int
    custom_id: Any
    url: str = ""
    body: Json | None = None
    problem: str | None = None
    corrections: Json = field(default_factory=dict)  # to the body that is sent. The id is of the body without them

    @property
    def id(self) -> str:
        described = json.dumps([self.number, self.custom_id, self.url, self.body], sort_keys=True)
        return f"batch_req_{hashlib.sha256(described.encode()).hexdigest()[:24]}"


@dataclass(frozen=True)
class Job:
    """Lines are OpenAI's batch JSONL if `jsonl`, and else prompts, sent to `route`. `defaults` fill in each body."""

    source: Path
    jsonl: bool
    route: str
    defaults: Mapping[str, Any]
    model: str | None = None  # replaces each body's own

    def lines(self) -> Iterator[Line]:
        """Blank lines are passed over, and not counted."""
        for number, text in enumerate(texts(self.source), 1):
            try:
                line = self._parse(number, text)
                yield replace(line, body=line.body | {"model": self.model}) if self.model and line.body else line
            except (ValueError, RecursionError) as error:
                yield Line(number, f"line-{number}", problem=f"request {number}: {error}")

    def _parse(self, number: int, text: str) -> Line:
        if len(text) > MAX_LINE:
            raise ValueError(f"the line is over the limit of {MAX_LINE} characters")
        if not is_text(text):
            raise ValueError("the line is not valid UTF-8; save the file as UTF-8 or UTF-16")
        if not self.jsonl:
            prompt = {"messages": [{"role": "user", "content": text}]} if "chat" in self.route else {"prompt": text}
            return Line(number, f"line-{number}", self.route, {**self.defaults, **prompt})
        try:
            request = json.loads(text)
        except json.JSONDecodeError as error:
            raise ValueError(f"the line is not JSON: {error.msg} at column {error.colno}") from None
        if not isinstance(request, dict):
            raise ValueError("the line is not a JSON object")
        name = request.get("custom_id", f"line-{number}")
        if (
            request.get("url") not in ROUTES
            or request.get("method", "POST") != "POST"
            or not isinstance(request.get("body"), dict)
        ):
            return Line(
                number,
                name,
                problem=f"request {number}: it needs a body, the method POST, and a url among {', '.join(ROUTES)}",
            )
        if request["body"].get("stream"):
            return Line(number, name, problem=f"request {number}: a request in a batch cannot stream")
        if unknown := request.keys() - {"custom_id", "method", "url", "body"}:
            return Line(number, name, problem=f"request {number}: {min(unknown)!r} belongs in the body, if anywhere")
        defaults = self.defaults if "completions" in request["url"] else {}
        body = request["body"]
        return Line(number, name, request["url"], {**defaults, **body}, corrections=_corrections(defaults, body))


def _corrections(defaults: Mapping[str, Any], body: Json) -> Json:
    """A null is the same as a field left out, and max_completion_tokens is the same as max_tokens."""
    corrections = {name: value for name, value in defaults.items() if name in body and body[name] is None}
    if "max_tokens" in defaults and body.get("max_completion_tokens") is not None:
        corrections["max_tokens"] = body.get("max_tokens")
    return corrections


def texts(path: Path) -> Iterator[str]:
    """The lines that are not blank, stripped. Of one that is too long, only as much as shows that it is."""
    with open_text(path) as file:
        while text := file.readline(MAX_LINE + 2):
            rest = text
            while len(rest) > MAX_LINE and not rest.endswith("\n"):
                rest = file.readline(MAX_LINE + 2)
            if text := text if len(text) > MAX_LINE + 1 else text.strip(" \t\n\ufeff\x1a"):
                yield text


def resume(job: Job, out: BinaryIO) -> tuple[Iterator[Line], int, int]:
    """Lock `out` and cut off a half-written record. Returns the lines left, and how many are done and failed."""
    try:
        fcntl.flock(out, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidRequest(f"another job is writing to {out.name}") from None
    lines, size, done, failed = job.lines(), 0, 0, 0
    out.seek(0)
    for record in out:
        line = next(lines, None)
        start = b'{"id": "%s"' % (line.id if line else "").encode()
        if not line or record[: len(start)] != start[: len(record)]:
            raise InvalidRequest(
                f"record {done + 1} of {out.name} is not from this input and options: name another file"
            )
        if record.endswith(b"\n"):
            size, done = size + len(record), done + 1
            failed += not record.rstrip().endswith(b'"error": null}')
        else:
            lines = itertools.chain([line], lines)
    out.truncate(size)
    return lines, done, failed


async def run(
    lines: Iterator[Line], send: Send, out: BinaryIO, concurrency: int, on_record: Callable[[Json], None]
) -> None:
    """If `send` raises, the job stops there, and can be resumed."""
    gate = asyncio.Semaphore(concurrency)
    window: deque[asyncio.Task[Json]] = deque()

    async def answer(line: Line) -> Json:
        record = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
        if line.body is None:
            return record | {"error": {"code": "invalid_line", "message": line.problem}}
        async with gate:
            status, request_id, body = await send(line.url, line.body | line.corrections)
        response = {"status_code": status, "request_id": request_id, "body": body}
        return record | {"response": response, "error": None if status == 200 else body.get("error") or body}

    async def write_first() -> None:
        record = await window.popleft()
        text = json.dumps(record, ensure_ascii=False)
        out.write((text if is_text(text) else json.dumps(record)).encode() + b"\n")
        out.flush()
        on_record(record)

    try:
        for line in lines:
            window.append(asyncio.create_task(answer(line)))
            while window and (window[0].done() or len(window) >= WINDOW * concurrency):
                await write_first()
        while window:
            await write_first()
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)
