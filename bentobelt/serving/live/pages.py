"""The live page, and BentoML's own, which is kept from calling another host."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

LIVE = "/live"
SWAGGER = "/swagger"
MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
LIVE_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:"
BENTOML_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"

View = Callable[[Request], Awaitable[Response]]


def live_routes() -> list[Route]:
    """The page's other files are under its path."""
    routes = []
    for file in files(__package__).iterdir():
        if media_type := MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = LIVE if file.name == "index.html" else f"{LIVE}/{file.name}"
            routes.append(Route(path, _fixed(file.read_bytes(), media_type)))
    return routes


def rehouse_index(app: Starlette, live: View | None) -> None:
    """BentoML's page is at /swagger, and at the root too unless the `live` page is to be."""
    for position, route in enumerate(app.routes):
        if isinstance(route, Route) and route.name == "index":
            confined = _confined(route.endpoint)
            app.routes[position] = Route(route.path, live or confined, name=route.name)
            app.routes.append(Route(route.path.rstrip("/") + SWAGGER, confined))
            return


def _fixed(content: bytes, media_type: str) -> View:
    async def view(_: Request) -> Response:
        headers = {"Content-Security-Policy": LIVE_POLICY, "Cache-Control": "no-cache"}
        return Response(content, headers=headers, media_type=media_type)

    return view


def _confined(page: View) -> View:
    async def view(request: Request) -> Response:
        response = await page(request)
        response.headers["Content-Security-Policy"] = BENTOML_POLICY
        return response

    return view
