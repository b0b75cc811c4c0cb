"""Which route goes to which runner, and the OpenAPI spec of them all."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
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
from bentobelt.generation.runnable import LanguageModel
from bentobelt.generation.validation import parse
from bentobelt.runtime.runnable import methods
from bentobelt.runtime.runner import Runner
from bentobelt.serving.replies import error_response, json_response

Handler = Callable[[Any], Awaitable[Response]]  # from a route's body to its reply


@dataclass(frozen=True)
class Endpoint:
    path: str
    body: type[bodies.Body]
    handlers: dict[str, Handler] = field(default_factory=dict)  # by model name; the first is the default

    async def serve(self, request: Request) -> Response:
        return await self.answer(await request.body())

    async def answer(self, encoded: bytes) -> Response:
        try:
            body = parse(self.body, encoded)
            return await self._handler(body.model)(body)
        except Exception as error:
            return error_response(error)

    def _handler(self, model: str | None) -> Handler:
        if not self.handlers:
            raise UnknownModel(f"no model here is for {self.path}: add one to the setting extra_models", "model")
        if not model:
            return next(iter(self.handlers.values()))
        if model not in self.handlers:
            served = ", ".join(self.handlers)
            raise UnknownModel(f"the model {model!r} is not served at {self.path}, only {served}", "model")
        return self.handlers[model]


def endpoints(runners: Sequence[Runner]) -> list[Endpoint]:
    completions = Endpoint("/v1/completions", bodies.CompletionBody)
    chat = Endpoint("/v1/chat/completions", bodies.ChatBody)
    tokenize = Endpoint("/tokenize", bodies.TokenizeBody)
    detokenize = Endpoint("/detokenize", bodies.DetokenizeBody)
    embeddings = Endpoint("/v1/embeddings", bodies.EmbeddingBody)
    rerank = Endpoint("/v1/rerank", bodies.RerankBody)
    for runner in runners:
        if issubclass(runner.runnable, LanguageModel):
            language = LanguageRoutes(runner)
            completions.handlers[runner.name] = language.complete
            chat.handlers[runner.name] = language.chat
            tokenize.handlers[runner.name] = language.tokenize
            detokenize.handlers[runner.name] = language.detokenize
        if "embed" in methods(runner.runnable):
            embeddings.handlers[runner.name] = partial(encoders.embed, runner)
        if "score" in methods(runner.runnable):
            rerank.handlers[runner.name] = partial(encoders.rerank, runner)
    return [completions, chat, tokenize, detokenize, embeddings, rerank]


def openai_app(runners: Sequence[Runner]) -> Starlette:
    """The OpenAI routes, for `service(..., app=...)`. A runner's name is its model's name in requests.

    A LanguageModel gets the generation routes. A runner with a method `embed(texts)` gets /v1/embeddings, and
    one with `score(pairs)` gets /v1/rerank.
    """
    posts = endpoints(runners)
    cards = {runner.name: _model_card(runner.name, posts) for runner in runners}

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(cards.values())})

    async def show_model(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in cards:
            return error_response(UnknownModel(f"the model {name!r} is not served here"))
        return json_response(cards[name])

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


def _model_card(name: str, posts: list[Endpoint]) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "bentobelt",
        "routes": [each.path for each in posts if name in each.handlers],
    }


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
