"""Reading request bodies, within a limit for each and one for all together."""

import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import anyio
import numpy as np
from numpy.typing import NDArray
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from bentobelt.errors import InvalidRequest, Overloaded, TooLarge
from bentobelt.settings import MAX_BODY_BYTES, Settings

MAX_NESTING = 64
ALLOWANCE_BYTES = 16 * 2**20  # each of these in max_body_bytes allows a body this many containers and values:
MAX_CONTAINERS = 2**17
MAX_VALUES = 2**20
INLINE_CHECK_BYTES = 2**16  # a longer body's shape is checked off the event loop
NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
BODIES_IN_BUDGET = 8  # of the largest size
FREE_BYTES = 2**16  # a body this small is never refused for the sake of others
UPLOADS = ("multipart/", "image/", "audio/", "video/", "application/octet-stream", "application/vnd.bentoml+pickle")
MAX_UPLOAD_BYTES = 32 * 2**20
RECORDINGS = "/v1/audio/"  # routes that read an upload a piece at a time
MAX_RECORDING_BYTES = 512 * 2**20  # three hours of MP3 at its best, or of WAV at 16 kHz
UPLOADS_IN_BUDGET = 5
BLANK = rb"[\s\0\xef\xbb\xbf\xfe\xff]*+"  # what may come before JSON, in any encoding
JSON_START = re.compile(BLANK + rb"[\[{]")  # of an array or object
OTHER_START = re.compile(BLANK + rb"[^\[{]")
SPOOL_BYTES = 2**20  # a longer upload goes to disk, and is read back in pieces of this size


class Budget:
    """The bytes of the bodies of one kind whose requests are in progress. It is used from one event loop."""

    def __init__(self, limit: "Limit", count: int) -> None:
        """It holds `count` of the largest."""
        self.limit = limit
        self._count = count
        self._total = count * limit.size
        self._held: dict[object, int] = {}
        self._used = 0

    @contextmanager
    def account(self) -> Iterator[object]:
        """What is charged to it is free again at the end."""
        account = object()
        try:
            yield account
        finally:
            self._used -= self._held.pop(account, 0)

    def charge(self, account: object, received: int, expected: int) -> None:
        """Only what has arrived counts, so a caller cannot hold room by announcing a body that it never sends."""
        if expected <= FREE_BYTES:
            return
        others = self._used - self._held.pop(account, 0)
        self._used = others
        is_large = expected > self.limit.size // 16
        room = self._total
        if is_large:  # large ones leave some for the rest
            room -= self.limit.size
        if others + expected > room:
            raise Overloaded(
                f"the bodies of the requests in progress are at their limit of {self._total} bytes "
                f"({self._count} times {self.limit.setting})"
            )
        self._held[account] = received
        self._used += received


class Limit(NamedTuple):
    size: int
    setting: str

    def check(self, size: int) -> None:
        if size > self.size:
            raise TooLarge(f"the request's body is over the limit of {self.size} bytes ({self.setting})")


class Body:
    """A whole body, to be received again. An upload is kept in a file with no name, which cannot be left behind."""

    def __init__(self, headers: Headers) -> None:
        self.in_memory = bytearray()
        self.is_read = False
        self._is_upload = _is_upload(headers)
        self._file: IO[bytes] | None = None

    async def fill(self, receive: Receive) -> None:
        """Raises ClientDisconnect if the caller leaves first."""
        more = True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self.in_memory += message.get("body", b"")
            more = message.get("more_body", False)
            if not self._file and self._is_upload and len(self.in_memory) > SPOOL_BYTES:
                self._file = tempfile.TemporaryFile() if OTHER_START.match(self.in_memory) else None  # noqa: SIM115
            if self._file and (len(self.in_memory) > SPOOL_BYTES or not more):
                await anyio.to_thread.run_sync(self._file.write, self.in_memory)
                self.in_memory.clear()
        if self._file:
            self._file.seek(0)

    async def receive(self) -> Message:
        piece = await anyio.to_thread.run_sync(self._file.read, SPOOL_BYTES) if self._file else bytes(self.in_memory)
        self.is_read = not (self._file and piece)
        if self.is_read:
            self.close()
        return {"type": "http.request", "body": piece, "more_body": not self.is_read}

    def close(self) -> None:
        self.in_memory = bytearray()  # an error's traceback would keep it
        if self._file:
            self._file.close()


class BodyLimits:
    def __init__(self, settings: Settings) -> None:
        self._limit = upload_limit = Limit(settings.max_body_bytes, "max_body_bytes")
        if settings.max_upload_bytes or settings.max_body_bytes == MAX_BODY_BYTES:
            upload_limit = Limit(settings.max_upload_bytes or MAX_UPLOAD_BYTES, "max_upload_bytes")
        self._bodies = Budget(self._limit, BODIES_IN_BUDGET)
        self._uploads = self._bodies if upload_limit is self._limit else Budget(upload_limit, UPLOADS_IN_BUDGET)
        self._recordings = self._uploads
        if settings.max_upload_bytes is None and self._uploads is not self._bodies:
            self._recordings = Budget(Limit(MAX_RECORDING_BYTES, "max_upload_bytes"), UPLOADS_IN_BUDGET)

    @contextmanager
    def within(self, path: str, headers: Headers, receive: Receive) -> Iterator[Receive]:
        """It raises TooLarge or Overloaded, at once for a declared length, and else as the body arrives.

        Routes parse JSON whatever type its sender claims, so its limit goes by what the body holds.
        """
        length = headers.get("content-length", "")
        declared = int(length) if length.isdigit() else 0
        uploads = self._recordings if path.startswith(RECORDINGS) else self._uploads
        budget = uploads if _is_upload(headers) else self._bodies
        limit = budget.limit
        received = 0
        is_blank = True

        def check() -> None:
            limit.check(max(declared, received))
            budget.charge(account, received, max(declared, received))

        async def receive_within_limits() -> Message:
            nonlocal limit, received, is_blank
            message = await receive()
            if piece := message.get("body"):
                received += len(piece)
                if is_blank and (JSON_START.match(piece) or received > len(piece) + self._limit.size):
                    limit = min(limit, self._limit)
                    is_blank = False
                is_blank = is_blank and not OTHER_START.match(piece)
                check()
            return message

        with budget.account() as account:
            check()
            yield receive_within_limits

    async def check_json(self, body: bytes | bytearray) -> None:
        """If it is JSON at all."""
        if not JSON_START.match(body):
            return
        self._limit.check(len(body))
        allowances = math.ceil(self._limit.size / ALLOWANCE_BYTES)
        if len(body) > INLINE_CHECK_BYTES:
            await anyio.to_thread.run_sync(check_shape, body, allowances)
        elif body.count(b"[") + body.count(b"{") > MAX_NESTING:  # the one limit that a short body can be over
            check_shape(body, allowances)


def _is_upload(headers: Headers) -> bool:
    return headers.get("content-type", "").startswith(UPLOADS)


def check_shape(body: bytes | bytearray, allowances: int) -> None:
    """Parsing holds the GIL, and so every stream, for a time that grows with the count of values, not of bytes."""
    marks = _punctuation(body)
    opening = (marks == ord("[")) | (marks == ord("{"))
    closing = (marks == ord("]")) | (marks == ord("}"))

    max_containers = MAX_CONTAINERS * allowances
    if np.count_nonzero(opening) > max_containers:
        raise InvalidRequest(f"the request's JSON has more arrays and objects than the limit of {max_containers}")

    max_values = MAX_VALUES * allowances
    if np.count_nonzero(marks == ord(",")) + 1 > max_values:
        raise InvalidRequest(f"the request's JSON has more values than the limit of {max_values}")

    depths = np.cumsum(opening.astype(np.int8) - closing.astype(np.int8), dtype=np.int32)
    if depths.max(initial=0) > MAX_NESTING:
        raise InvalidRequest(f"the request's JSON is nested deeper than the limit of {MAX_NESTING}")


def _punctuation(body: bytes | bytearray) -> NDArray[np.uint8]:
    """The brackets, braces and commas that are outside strings, in order, among some quotes."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_PUNCTUATION), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    outside: NDArray[np.uint8] = marks[~is_in_string]
    return outside
