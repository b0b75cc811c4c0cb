"""Who is calling. A method sees it in its context, on whichever thread it runs."""

from contextvars import ContextVar

key_name: ContextVar[str] = ContextVar("key_name", default="")  # which API key the request bore
