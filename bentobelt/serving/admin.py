"""The routes under /admin, which change the models of a running service. They exist only with an `admin_key`."""

import json
import logging
from functools import partial

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bentobelt.errors import BentobeltError, Forbidden, InvalidRequest, Overloaded, StartupError, brief
from bentobelt.serving.changes import Changes, Fields
from bentobelt.serving.http import exchange as exchanges
from bentobelt.serving.http.replies import error_response, json_response
from bentobelt.serving.lifecycle import Lifecycle

logger = logging.getLogger(__name__)

ACTIONS = ("add", "replace", "remove", "load", "unload")
MAX_WAITING_CHANGES = 16
NOTE = "This lasts until the server stops: a restart goes back to the settings."
OWN_NOTES = {"load": "If it is on demand, it can be unloaded again.", "unload": "Its next request loads it again."}


def admin_routes(lifecycle: Lifecycle, changes: Changes, service: str) -> list[Route]:
    one_at_a_time = anyio.CapacityLimiter(1)

    def change(action: str, fields: Fields) -> str:
        name: str = getattr(changes, action)(fields)
        try:
            changes.save(service)
        except OSError as error:
            raise BentobeltError(f"{name} was changed, but a crash would undo that: {brief(error)}") from error
        return name

    async def serve(action: str, request: Request) -> Response:
        try:
            _check_allowed(lifecycle)
            if one_at_a_time.statistics().tasks_waiting >= MAX_WAITING_CHANGES:
                raise Overloaded(f"{MAX_WAITING_CHANGES} changes are waiting already")
            name = await anyio.to_thread.run_sync(change, action, _fields(await request.body()), limiter=one_at_a_time)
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
