"""Reading request bodies, within a limit for each and one for all together."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import anyio
import numpy as np
from numpy.typing import NDArray
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from bentobelt.errors import InvalidRequest, Overloaded, TimedOut, TooLarge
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
MAX_UPLOAD_BYTES = 32 * 2**20  # OpenAI takes sound files of 25 MB
UPLOADS_IN_BUDGET = 4
JSON_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*[\[{]")  # of an array or object, in any encoding


class Budget:
    """The bytes of all the bodies whose requests are in progress. It is used from one event loop."""

    def __init__(self, max_body_bytes: int, max_upload_bytes: int = 0) -> None:
        self._max_body_bytes = max_body_bytes
        self._total = max(BODIES_IN_BUDGET * max_body_bytes, UPLOADS_IN_BUDGET * max_upload_bytes)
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
        is_large = expected > self._max_body_bytes // 16
        room = self._total
        if is_large:  # large ones leave some for the rest
            room -= self._max_body_bytes
        if others + expected > room:
            raise Overloaded(
                f"the bodies of the requests in progress are at their limit of {self._total} bytes "
                f"({BODIES_IN_BUDGET} times max_body_bytes, or {UPLOADS_IN_BUDGET} times max_upload_bytes)"
            )
        self._held[account] = received
        self._used += received


class Limit(NamedTuple):
    size: int
    setting: str

    def check(self, size: int) -> None:
        if size > self.size:
            raise TooLarge(f"the request's body is over the limit of {self.size} bytes ({self.setting})")


class BodyReader:
    def __init__(self, settings: Settings) -> None:
        self._limit = self._upload_limit = Limit(settings.max_body_bytes, "max_body_bytes")
        if settings.max_upload_bytes or settings.max_body_bytes == MAX_BODY_BYTES:
            self._upload_limit = Limit(settings.max_upload_bytes or MAX_UPLOAD_BYTES, "max_upload_bytes")
        self.budget = Budget(self._limit.size, self._upload_limit.size)
        self._timeout = settings.timeout_s

    async def read(self, headers: Headers, receive: Receive, account: object) -> bytes:
        """Raises ClientDisconnect if the caller leaves first.

        Routes parse JSON whatever type its sender claims, so its limits go by what the body holds.
        """
        length = headers.get("content-length", "")
        declared = int(length) if length.isdigit() else 0
        is_upload = headers.get("content-type", "").startswith(UPLOADS)
        with anyio.move_on_after(self._timeout) as deadline:
            body = await self._receive(receive, declared, self._upload_limit if is_upload else self._limit, account)
        if deadline.cancelled_caught:
            raise TimedOut(f"the request's body did not arrive within {self._timeout:g} s (timeout_s)")
        await self.check_json(body)
        return body

    async def check_json(self, body: bytes) -> None:
        """If it is JSON at all."""
        if not JSON_START.match(body):
            return
        self._limit.check(len(body))
        allowances = math.ceil(self._limit.size / ALLOWANCE_BYTES)
        if len(body) > INLINE_CHECK_BYTES:
            await anyio.to_thread.run_sync(check_shape, body, allowances)
        elif body.count(b"[") + body.count(b"{") > MAX_NESTING:  # the one limit that a short body can be over
            check_shape(body, allowances)

    async def _receive(self, receive: Receive, declared: int, limit: Limit, account: object) -> bytes:
        body = bytearray()
        more = True
        try:
            while True:
                expected = max(declared, len(body))
                limit.check(expected)
                self.budget.charge(account, len(body), expected)
                if not more:
                    return bytes(body)
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body += message.get("body", b"")
                more = message.get("more_body", False)
        finally:
            body.clear()  # an error's traceback would keep it


def check_shape(body: bytes, allowances: int) -> None:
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


def _punctuation(body: bytes) -> NDArray[np.uint8]:
    """The brackets, braces and commas that are outside strings, in order, among some quotes."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_PUNCTUATION), np.uint8)
    is_in_string = np.logical_xor.accumulate(marks == ord('"'))
    outside: NDArray[np.uint8] = marks[~is_in_string]
    return outside
