"""Errors and events on the wire. Our errors have OpenAI's shape on every route but Anthropic's."""

import json
import logging
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from bentoml.exceptions import BentoMLException
from pydantic_core import to_json
from starlette.responses import Response

from adaptive_batching.calls import is_out_of_memory
from bentobelt.errors import BentobeltError, RateLimited

logger = logging.getLogger(__name__)

request_id: ContextVar[str] = ContextVar("request_id", default="-")

MAX_MESSAGE_LENGTH = 2000
RETRY_SECONDS = 1
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": str(RETRY_SECONDS)},
    503: {"Retry-After": str(RETRY_SECONDS)},
    504: {"Connection": "close"},  # or a body that stopped half-way could hold its connection for as long again
}
ANTHROPIC_ROUTES = "/v1/messages"
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


@dataclass(frozen=True)
class Problem:
    status: int
    code: str
    message: str
    param: str | None = None

    def body(self, path: str) -> dict[str, Any]:
        fields = {"message": self.message[:MAX_MESSAGE_LENGTH], "param": self.param, "code": self.code}
        if ANTHROPIC_ROUTES in path:
            kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, **fields, "details": {"error_code": self.code}}}
        return {"error": {"type": _openai_type(self.status), **fields}}


def describe(error: BaseException) -> Problem:
    """An unexpected error is logged, and its text is kept from the caller."""
    if isinstance(error, BentobeltError):
        problem = Problem(error.status, error.code, str(error), error.param)
    elif isinstance(error, BentoMLException) and error.error_code < 500:
        problem = Problem(int(error.error_code), "invalid_request", str(error))
    else:
        cause = "the model ran out of memory" if is_out_of_memory(error) else f"the model raised {type(error).__name__}"
        problem = Problem(
            500, "internal_error", f"{cause}; the server's log has more, under request {request_id.get()}"
        )
    if problem.status == 500:
        logger.error("Request %s failed", request_id.get(), exc_info=error)
    return problem


def _openai_type(status: int) -> str:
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


def error_response(error: BaseException, path: str = "") -> Response:
    problem = describe(error)
    response = json_response(problem.body(path), problem.status)
    if isinstance(error, RateLimited):
        response.headers["Retry-After"] = str(error.retry_seconds)
    return response


def event(data: bytes, name: str | None = None) -> bytes:
    """A server-sent event. `data` is JSON, and so one line."""
    data_line = b"data: " + data + b"\n\n"
    if name:
        return f"event: {name}\n".encode() + data_line
    return data_line


def error_event(error: BaseException, path: str = "") -> bytes:
    return event(json.dumps(describe(error).body(path)).encode(), "error")
