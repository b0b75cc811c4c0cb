"""Errors and events on the wire. Every route uses OpenAI's error shape."""

import json
import logging
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from bentoml.exceptions import BentoMLException
from pydantic_core import to_json
from starlette.responses import Response

from adaptive_batching.calls import is_out_of_memory
from bentobelt.errors import BentobeltError

logger = logging.getLogger(__name__)

request_id: ContextVar[str] = ContextVar("request_id", default="-")

RETRY_SECONDS = 1
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    **{status: {"Retry-After": str(RETRY_SECONDS)} for status in (429, 503)},
    504: {"Connection": "close"},  # or a body that stopped half-way could hold its connection for as long again
}


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """A status and a body. An unexpected error is logged, and its text is kept from the caller."""
    if isinstance(error, BentobeltError):
        status, code, message = error.status, error.code, str(error)
    elif isinstance(error, BentoMLException) and error.error_code < 500:
        status, code, message = int(error.error_code), "invalid_request", str(error)
    else:
        cause = "the model ran out of memory" if is_out_of_memory(error) else f"the model raised {type(error).__name__}"
        status, code = 500, "internal_error"
        message = f"{cause}; the server's log has more, under request {request_id.get()}"
    if status == 500:
        logger.error("Request %s failed", request_id.get(), exc_info=error)
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    param = error.param if isinstance(error, BentobeltError) else None
    return status, {"error": {"message": message[:2000], "type": kind, "param": param, "code": code}}


def json_response(body: Any, status: int = 200) -> Response:
    return Response(
        json.dumps(body, separators=(",", ":"), allow_nan=False), status, HEADERS.get(status), "application/json"
    )


def listing(envelope: dict[str, Any], name: str, items: Iterable[Any]) -> Response:
    """The envelope, with a list under `name`. Encoding holds the GIL, and so every stream, for one item at a time."""
    parts = [to_json(envelope | {name: []}).removesuffix(b"]}")]
    for number, item in enumerate(items):
        parts += b"," if number else b"", to_json(item)
    return Response(b"".join([*parts, b"]}"]), media_type="application/json")


def error_response(error: BaseException) -> Response:
    status, body = describe(error)
    return json_response(body, status)


def event(data: bytes, name: str | None = None) -> bytes:
    """A server-sent event. `data` is JSON, and so one line."""
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + data + b"\n\n"


def error_event(error: BaseException) -> bytes:
    return event(json.dumps(describe(error)[1]).encode(), "error")
