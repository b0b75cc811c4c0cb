"""The routes under /admin, which change the models of a running service. They exist only with an `admin_key`."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bentobelt.errors import Forbidden, InvalidRequest, Overloaded, StartupError, UnknownModel
from bentobelt.runtime.entry import Entry
from bentobelt.runtime.group import RunnerGroup
from bentobelt.serving import exchange as exchanges
from bentobelt.serving.lifecycle import Lifecycle
from bentobelt.serving.replies import error_response, json_response

logger = logging.getLogger(__name__)

ACTIONS = ("add", "replace", "remove", "load", "unload")
MAX_WAITING_CHANGES = 16
NOTE = "This lasts until the server stops: a restart goes back to the settings."
OWN_NOTES = {"load": "If it is on demand, it can be unloaded again.", "unload": "Its next request loads it again."}

Fields = dict[str, Any]


class Changes:
    """What can be done to any Runnable. Each method takes a request's fields, and returns the name that it changed."""

    def __init__(self, group: RunnerGroup) -> None:
        self.group = group

    def add(self, fields: Fields) -> str:
        raise InvalidRequest("this service cannot add a model, since it has no openai_app to serve one through")

    def replace(self, fields: Fields) -> str:
        """Build it anew, from whatever its files now hold."""
        entry = self.entry(fields)
        self.group.registry.install(entry, entry.spec)
        return entry.name

    def remove(self, fields: Fields) -> str:
        entry = self.entry(fields)
        self.group.registry.remove(entry)
        return entry.name

    def load(self, fields: Fields) -> str:
        entry = self.entry(fields)
        self.group.registry.load(entry)
        return entry.name

    def unload(self, fields: Fields) -> str:
        entry = self.entry(fields)
        self.group.registry.unload(entry)
        return entry.name

    def entry(self, fields: Fields) -> Entry:
        """The one that the only field, `name`, names."""
        entries = {entry.name: entry for entry in self.group.entries}
        name = fields.get("name")
        if not isinstance(name, str):
            raise InvalidRequest("name: it is needed, as text", "name")
        parents = {adapter: entry.name for entry in entries.values() for adapter in entry.adapter_names}
        if name in parents:
            raise InvalidRequest(f"{name} is an adapter of {parents[name]}, and this takes a model", "name")
        if name not in entries:
            known = ", ".join([*entries, *parents]) or "none"
            raise UnknownModel(f"there is no model {name!r} here, only {known}", "name")
        if others := fields.keys() - {"name"}:
            raise InvalidRequest(f"{min(others)}: this change to {name} takes only its name", min(others))
        return entries[name]


def admin_routes(lifecycle: Lifecycle, changes: Changes) -> list[Route]:
    one_at_a_time = anyio.CapacityLimiter(1)

    async def serve(action: str, request: Request) -> Response:
        try:
            _check_allowed(lifecycle)
            if one_at_a_time.statistics().tasks_waiting >= MAX_WAITING_CHANGES:
                raise Overloaded(f"{MAX_WAITING_CHANGES} changes are waiting already")
            change: Callable[[Fields], str] = getattr(changes, action)
            name = await anyio.to_thread.run_sync(change, _fields(await request.body()), limiter=one_at_a_time)
        except StartupError as refusal:
            return error_response(InvalidRequest(str(refusal)))
        except Exception as error:
            return error_response(error)
        logger.info("Done for the admin key: %s %r", action, name)
        return json_response({"name": name, "note": OWN_NOTES.get(action, NOTE), **lifecycle.group.listing()})

    if not lifecycle.settings.admin_key:
        return []
    return [Route(f"/admin/{action}", partial(serve, action), methods=["POST"]) for action in ACTIONS]


def _check_allowed(lifecycle: Lifecycle) -> None:
    exchange = exchanges.current.get()
    if not (exchange and exchange.key.is_admin):
        raise Forbidden("changing models takes the admin key, as 'Authorization: Bearer KEY'")
    if lifecycle.against_changes:
        raise InvalidRequest(f"models cannot be changed here: {lifecycle.against_changes}")


def _fields(body: bytes) -> Fields:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}
