"""Which route goes to which runner, and the OpenAPI spec of them all."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bentobelt.api import bodies, encoders
from bentobelt.api.language import LanguageRoutes
from bentobelt.errors import UnknownModel
from bentobelt.generation.options import parse
from bentobelt.generation.runnable import LanguageModel
from bentobelt.runtime.runnable import methods
from bentobelt.runtime.runner import Runner
from bentobelt.serving.replies import error_response, json_response


@dataclass(frozen=True)
class Endpoint:
    path: str
    body: type[bodies.Body]
    handlers: dict[str, Callable[[Any], Awaitable[Response]]]  # by model name; the first is the default

    async def serve(self, request: Request) -> Response:
        return await self.answer(await request.body())

    async def answer(self, encoded: bytes) -> Response:
        try:
            body = parse(self.body, encoded)
            handler = self.handlers.get(body.model or next(iter(self.handlers), ""))
            if not self.handlers:
                raise UnknownModel(f"no model here is for {self.path}: add one to the setting extra_models", "model")
            if handler is None:
                served = ", ".join(self.handlers)
                raise UnknownModel(f"the model {body.model!r} is not served at {self.path}, only {served}", "model")
            return await handler(body)
        except Exception as error:
            return error_response(error)


def endpoints(runners: Sequence[Runner]) -> list[Endpoint]:
    language = {runner.name: LanguageRoutes(runner) for runner in runners if issubclass(runner.runnable, LanguageModel)}

    def having(method: str, handler: Callable[..., Awaitable[Response]]) -> dict[str, Any]:
        return {runner.name: partial(handler, runner) for runner in runners if method in methods(runner.runnable)}

    return [
        Endpoint("/v1/completions", bodies.CompletionBody, {name: each.complete for name, each in language.items()}),
        Endpoint("/v1/chat/completions", bodies.ChatBody, {name: each.chat for name, each in language.items()}),
        Endpoint("/tokenize", bodies.TokenizeBody, {name: each.tokenize for name, each in language.items()}),
        Endpoint("/detokenize", bodies.DetokenizeBody, {name: each.detokenize for name, each in language.items()}),
        Endpoint("/v1/embeddings", bodies.EmbeddingBody, having("embed", encoders.embed)),
        Endpoint("/v1/rerank", bodies.RerankBody, having("score", encoders.rerank)),
    ]


def openai_app(runners: Sequence[Runner]) -> Starlette:
    """The OpenAI routes, for `service(..., app=...)`. A runner's name is its model's name in requests.

    A LanguageModel gets the generation routes. A runner with a method `embed(texts)` gets /v1/embeddings, and
    one with `score(pairs)` gets /v1/rerank.
    """
    posts = endpoints(runners)
    card = {"object": "model", "created": int(time.time()), "owned_by": "bentobelt"}
    cards = {
        runner.name: {
            "id": runner.name,
            **card,
            "routes": [each.path for each in posts if runner.name in each.handlers],
        }
        for runner in runners
    }

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    async def show_model(request: Request) -> Response:
        name = request.path_params["name"]
        return (
            json_response(cards[name])
            if name in cards
            else error_response(UnknownModel(f"the model {name!r} is not served here"))
        )

    async def show_spec(_: Request) -> Response:
        return json_response(_spec([each for each in posts if each.handlers]))

    routes = [Route(each.path, each.serve, methods=["POST"]) for each in posts]
    return Starlette(
        routes=[
            *routes,
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/openapi.json", show_spec),
        ]
    )


def _spec(posts: list[Endpoint]) -> dict[str, Any]:
    schemas, shared = models_json_schema(
        [(each.body, "validation") for each in posts], ref_template="#/components/schemas/{model}"
    )
    responses = {
        "200": {"description": "As in OpenAI's API"},
        "default": {"description": "An error, in OpenAI's shape"},
    }
    paths: dict[str, Any] = {"/v1/models": {"get": {"responses": responses}}}
    for each in posts:
        content = {"application/json": {"schema": schemas[each.body, "validation"]}}
        paths[each.path] = {"post": {"requestBody": {"required": True, "content": content}, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "bentobelt", "version": "1"},
        "paths": paths,
        "components": {"schemas": shared.get("$defs", {})},
    }
