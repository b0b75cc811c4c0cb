"""Who is calling. A method sees it in its context, on whichever thread it runs."""

from contextvars import ContextVar
from threading import Event

from bentobelt.runtime.telemetry.usage import Usage

key_name: ContextVar[str] = ContextVar("key_name", default="")  # which API key the request bore
usage: ContextVar[Usage | None] = ContextVar("usage", default=None)  # of the request that the call is part of
built: ContextVar[Event | None] = ContextVar("built", default=None)  # of a Runnable whose start has made the call
