"""What a service has at which path, once all its apps are mounted."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from starlette.applications import Starlette
from starlette.routing import Match, Mount
from starlette.types import Scope

from bentobelt.serving.http.route_overrides import path_of
from bentobelt.serving.live.pages import LIVE, SWAGGER
from bentobelt.serving.observation import POLLED

PROBES = ("/livez", "/readyz", "/healthz")
BENTOML_PAGES = ("", "/", "/docs.json", SWAGGER)
OUR_SPEC = "/openapi.json"
TASK_STARTS = ("/submit", "/retry")


@dataclass(frozen=True)
class Paths:
    """Whole paths, with the service's prefix."""

    methods: frozenset[str]  # at which a POST ends in a call of one
    labels: frozenset[str]  # that metrics may name
    polled: frozenset[str]  # not logged, and answered while the model loads
    open: re.Pattern[str]  # to a GET without a key: probes, and pages that hold no state


def settle_paths(service: Any, observation: Starlette, opens_spec: bool) -> Paths:
    """The observation app loses the routes that a user's app has too. What is a user's stays behind the keys."""
    prefix = prefix_of(service)
    mounts = [Mount(path, app) for app, path, _ in service.mount_apps if app is not service.observation]

    def free(paths: Iterable[str]) -> list[str]:
        return [prefix + path for path in paths if not any(_answers(mount, prefix + path) for mount in mounts)]

    observation.routes[:] = [route for route in observation.routes if free([path_of(route)])]
    methods = set()
    for api in service.apis.values():
        methods.add(prefix + api.route)
        if api.is_task:
            methods.update(prefix + api.route + ending for ending in TASK_STARTS)
    labels = {*methods, *(prefix + path_of(route) for route in observation.routes)}
    labels.update(mount.path + path_of(route) for mount in mounts for route in mount.routes)

    live_pages = [path for path in map(path_of, observation.routes) if path.startswith(LIVE)]
    pages = [prefix + path for path in PROBES] + free([*live_pages, "/health", *BENTOML_PAGES])
    if opens_spec:
        pages.append(prefix + OUR_SPEC)
    patterns = [re.escape(page) for page in pages]
    for folder in ("/assets", "/static_content"):
        if not any(_reaches_into(mount, prefix + folder) for mount in mounts):
            patterns.append(re.escape(prefix + folder) + r"/[\w./-]+")
    return Paths(frozenset(methods), frozenset(labels), frozenset(free(POLLED)), re.compile("|".join(patterns)))


def prefix_of(service: Any) -> str:
    prefix = (service.path_prefix or "").strip("/")
    return f"/{prefix}" if prefix else ""


def route_path(scope: Scope) -> str:
    """As the routes see it, without that of a proxy or of an app that this one is mounted in."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def _answers(mount: Mount, path: str) -> bool:
    """A GET, as BentoML decides it: an app that is not Starlette's gets all that is under its path."""
    scope = {"type": "http", "method": "GET", "path": path, "root_path": "", "headers": []}
    match, inner = mount.matches(scope)
    if match is not Match.FULL or not isinstance(mount.app, Starlette):
        return match is Match.FULL
    return any(route.matches({**scope, **inner})[0] is Match.FULL for route in mount.routes)


def _reaches_into(mount: Mount, folder: str) -> bool:
    paths = [mount.path, *(mount.path + path_of(route) for route in mount.routes)]
    return any(path.startswith((folder, "/{")) for path in paths) or _answers(mount, folder + "/any")
