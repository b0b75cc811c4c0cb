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
from typing import Any, BinaryIO, NamedTuple

from bentobelt.errors import InvalidRequest
from bentobelt.textfiles import is_text, open_text

Json = dict[str, Any]
# From a route and a body, to a status, a request id and a body.
Send = Callable[[str, Json], Awaitable[tuple[int, str, Json]]]

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank")
LINE_KEYS = {"custom_id", "method", "url", "body"}
BLANKS = " \t\n\ufeff\x1a"  # with a byte order mark, and the end-of-file mark of DOS
MISREAD_SIGNS = "\0\u0a00"  # half of a wide character, and a newline with its bytes swapped
MAX_LINE = 16 * 2**20  # characters
WINDOW = 4  # times the concurrency: lines that may be done before an earlier one is, and so be lost to a kill


@dataclass(frozen=True)
class Line:
    """One line of the input: a request with its `body`, or else a `problem`."""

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
            except (ValueError, RecursionError) as error:
                line = Line(number, f"line-{number}", problem=f"request {number}: {error}")
            if self.model and line.body:
                line = replace(line, body=line.body | {"model": self.model})
            yield line

    def _parse(self, number: int, text: str) -> Line:
        if len(text) > MAX_LINE:
            raise ValueError(f"the line is over the limit of {MAX_LINE} characters")
        if not is_text(text):
            raise ValueError("the line is not valid UTF-8; save the file as UTF-8 or UTF-16")
        if any(sign in text for sign in MISREAD_SIGNS):
            raise ValueError("the line looks like UTF-16 or UTF-32 with no byte order mark; save the file as UTF-8")
        if self.jsonl:
            return self._request_line(number, _json_object(text))
        return self._prompt_line(number, text)

    def _prompt_line(self, number: int, prompt: str) -> Line:
        body = dict(self.defaults)
        if "chat" in self.route:
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
        return Line(number, f"line-{number}", self.route, body)

    def _request_line(self, number: int, request: Json) -> Line:
        custom_id = request.get("custom_id", f"line-{number}")
        problem = _problem_of(request)
        if problem:
            return Line(number, custom_id, problem=f"request {number}: {problem}")
        defaults = self.defaults if "completions" in request["url"] else {}
        body = request["body"]
        return Line(number, custom_id, request["url"], {**defaults, **body}, corrections=_corrections(defaults, body))


def _json_object(text: str) -> Json:
    try:
        request = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"the line is not JSON: {error.msg} at column {error.colno}") from None
    if not isinstance(request, dict):
        raise ValueError("the line is not a JSON object")
    return request


def _problem_of(request: Json) -> str | None:
    is_post = request.get("method", "POST") == "POST"
    has_body = isinstance(request.get("body"), dict)
    if not (is_post and has_body and request.get("url") in ROUTES):
        return f"it needs a body, the method POST, and a url among {', '.join(ROUTES)}"
    if request["body"].get("stream"):
        return "a request in a batch cannot stream"
    unknown = request.keys() - LINE_KEYS
    if unknown:
        return f"{min(unknown)!r} belongs in the body, if anywhere"
    return None


def _corrections(defaults: Mapping[str, Any], body: Json) -> Json:
    """A null is the same as a field left out, and max_completion_tokens is the same as max_tokens."""
    corrections = {name: value for name, value in defaults.items() if name in body and body[name] is None}
    if "max_tokens" in defaults and body.get("max_completion_tokens") is not None:
        corrections["max_tokens"] = body.get("max_tokens")
    return corrections


def texts(path: Path) -> Iterator[str]:
    """The lines that are not blank, stripped. Of one that is too long, only as much as shows that it is."""
    longest = MAX_LINE + 1  # with its newline
    with open_text(path) as file:
        while text := file.readline(longest + 1):
            piece = text
            while len(piece) > MAX_LINE and not piece.endswith("\n"):  # pass over the rest of the line
                piece = file.readline(longest + 1)
            if len(text) <= longest:
                text = text.strip(BLANKS)
            if text:
                yield text


class Progress(NamedTuple):
    lines_left: Iterator[Line]
    done: int
    failed: int  # of those done


def resume(job: Job, out: BinaryIO) -> Progress:
    """Lock `out`, check that its records are this job's, and cut off a half-written one."""
    _lock(out)
    lines = job.lines()
    kept_bytes = 0
    done = 0
    failed = 0
    out.seek(0)
    for record in out:
        line = next(lines, None)
        if line is None or not _is_record_of(line, record):
            raise InvalidRequest(
                f"record {done + 1} of {out.name} is not from this input and options: use the same, or another file"
            )
        if not record.endswith(b"\n"):  # half-written, so its line is still to do
            lines = itertools.chain([line], lines)
            break
        kept_bytes += len(record)
        done += 1
        if not record.rstrip().endswith(b'"error": null}'):
            failed += 1
    out.truncate(kept_bytes)
    return Progress(lines, done, failed)


def _lock(out: BinaryIO) -> None:
    try:
        fcntl.flock(out, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InvalidRequest(f"another job is writing to {out.name}") from None


def _is_record_of(line: Line, record: bytes) -> bool:
    """The record may be cut off anywhere, even inside its id."""
    start = b'{"id": "%s"' % line.id.encode()
    return record.startswith(start) or start.startswith(record)


async def run(
    lines: Iterator[Line], send: Send, out: BinaryIO, concurrency: int, on_record: Callable[[Json], None]
) -> None:
    """If `send` raises, the job stops there, and can be resumed."""
    in_flight = asyncio.Semaphore(concurrency)
    window: deque[asyncio.Task[Json]] = deque()

    async def answer(line: Line) -> Json:
        record = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
        if line.body is None:
            return record | {"error": {"code": "invalid_line", "message": line.problem}}
        async with in_flight:
            status, request_id, body = await send(line.url, line.body | line.corrections)
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status == 200:
            return record | {"response": response}
        return record | {"response": response, "error": body.get("error") or body}

    async def write_first() -> None:
        record = await window.popleft()
        out.write(_encode(record))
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


def _encode(record: Json) -> bytes:
    text = json.dumps(record, ensure_ascii=False)
    if not is_text(text):  # a lone surrogate can only be written escaped
        text = json.dumps(record)
    return text.encode() + b"\n"
