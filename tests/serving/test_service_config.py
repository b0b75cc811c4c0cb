"""What `bentobelt.service` builds or refuses, with no server."""

import pytest
from starlette.responses import Response
from starlette.routing import Route

import bentobelt
from bentobelt import Settings
from tests.runtime.runnables import Model


def test_a_service_listens_on_loopback_except_in_its_image(monkeypatch):
    assert bentobelt.service(Model).config["http"]["host"] == "127.0.0.1"
    monkeypatch.setenv("BENTOML_CONTAINERIZED", "true")
    assert bentobelt.service(Model).config["http"]["host"] == "0.0.0.0"


def test_a_runnable_with_no_methods_and_a_setting_for_no_method_are_refused():
    with pytest.raises(SystemExit, match="Unmarked has nothing to serve"):
        bentobelt.service(type("Unmarked", (bentobelt.Runnable,), {"run": lambda self: None}))
    with pytest.raises(SystemExit, match="did you mean count"):
        bentobelt.service(Model, settings=Settings(concurrency={"cuont": 2}))


def test_a_users_route_wins_over_one_of_ours():
    async def rerank(query: str) -> str:
        return query

    own = Route("/v1/responses", lambda _: Response(), methods=["POST"])
    app = bentobelt.openai_app([])
    app.routes.append(own)
    bentobelt.service(Model, rerank, app=app)
    assert [route for route in app.routes if route.path in ("/rerank", "/v1/responses")] == [own]
    assert "/v2/rerank" in [route.path for route in app.routes]
