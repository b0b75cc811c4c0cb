"""Routes of ours that give way to a user's own."""

from collections.abc import Collection, Sequence

from starlette.applications import Starlette
from starlette.routing import BaseRoute, Route


class OverridableRoute(Route):
    """A service drops it if its path is taken, so that a new route of ours breaks no service that had one there."""


def drop_overridden(apps: Sequence[Starlette], taken: Collection[str]) -> None:
    """To the paths that are `taken`, and to all other routes of these apps."""
    others = {path_of(route) for app in apps for route in app.routes if not isinstance(route, OverridableRoute)}
    others.update(taken)
    for app in apps:
        app.routes[:] = [
            each for each in app.routes if not (isinstance(each, OverridableRoute) and each.path in others)
        ]


def path_of(route: BaseRoute) -> str:
    return str(getattr(route, "path", ""))
