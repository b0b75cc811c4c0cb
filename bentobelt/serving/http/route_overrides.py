"""Routes of ours that give way to a user's own."""

from collections.abc import Collection

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Route


class OverridableRoute(Route):
    """A service drops it if its path is taken, so that a new route of ours breaks no service that had one there."""


def drop_overridden(app: Starlette, taken: Collection[str]) -> None:
    """Those at the paths that are `taken`, or that the app's other routes have."""
    others = {path_of(route) for route in app.routes if not isinstance(route, OverridableRoute)}
    others.update(taken)
    app.routes[:] = [each for each in app.routes if not (isinstance(each, OverridableRoute) and each.path in others)]


def path_of(route: BaseRoute) -> str:
    return str(getattr(route, "path", ""))
