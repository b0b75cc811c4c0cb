"""Errors and events on the wire. Our errors have OpenAI's shape on every route."""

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
    429: {"Retry-After": str(RETRY_SECONDS)},
    503: {"Retry-After": str(RETRY_SECONDS)},
    504: {"Connection": "close"},  # or a body that stopped half-way could hold its connection for as long again
}


def describe(error: BaseException) -> tuple[int, dict[str, Any]]:
    """A status and a body. An unexpected error is logged, and its text is kept from the caller."""
    param = None
    if isinstance(error, BentobeltError):
        status = error.status
        code = error.code
        message = str(error)
        param = error.param
    elif isinstance(error, BentoMLException) and error.error_code < 500:
        status = int(error.error_code)
        code = "invalid_request"
        message = str(error)
    else:
        status = 500
        code = "internal_error"
        cause = "the model ran out of memory" if is_out_of_memory(error) else f"the model raised {type(error).__name__}"
        message = f"{cause}; the server's log has more, under request {request_id.get()}"
    if status == 500:
        logger.error("Request %s failed", request_id.get(), exc_info=error)
    return status, {"error": {"message": message[:2000], "type": _error_type(status), "param": param, "code": code}}


def _error_type(status: int) -> str:
    if status == 429:
        return "rate_limit_error"
    if status < 500:
        return "invalid_request_error"
    return "server_error"


def json_response(body: Any, status: int = 200) -> Response:
    text = json.dumps(body, separators=(",", ":"), allow_nan=False)
    return Response(text, status, headers=HEADERS.get(status), media_type="application/json")


def listing(envelope: dict[str, Any], name: str, items: Iterable[Any]) -> Response:
    """The envelope, with a list under `name`. Encoding holds the GIL, and so every stream, for one item at a time."""
    opening = to_json(envelope | {name: []}).removesuffix(b"]}")
    parts = [opening]
    for index, item in enumerate(items):
        if index > 0:
            parts.append(b",")
        parts.append(to_json(item))
    parts.append(b"]}")
    return Response(b"".join(parts), media_type="application/json")


def error_response(error: BaseException) -> Response:
    status, body = describe(error)
    return json_response(body, status)


def event(data: bytes, name: str | None = None) -> bytes:
    """A server-sent event. `data` is JSON, and so one line."""
    data_line = b"data: " + data + b"\n\n"
    if name:
        return f"event: {name}\n".encode() + data_line
    return data_line


def error_event(error: BaseException) -> bytes:
    _, body = describe(error)
    return event(json.dumps(body).encode(), "error")
