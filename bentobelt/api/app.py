"""Which route goes to which runner, and the OpenAPI spec of them all."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from bentobelt.api import audio, chat, completions, embeddings, rerank, tokens
from bentobelt.api.endpoint import Endpoint, FormEndpoint, Handler
from bentobelt.api.language import LanguageRoutes, Lookup, NewWriter
from bentobelt.api.messages.body import CountBody, MessagesBody
from bentobelt.api.messages.reply import MessageWriter, count_tokens
from bentobelt.api.responses.body import ResponsesBody
from bentobelt.api.responses.reply import ResponseWriter
from bentobelt.errors import UnknownModel
from bentobelt.generation.runnable import LanguageModel
from bentobelt.runtime.declaration import methods
from bentobelt.runtime.runner import Runner
from bentobelt.serving.replies import error_response, json_response
from bentobelt.serving.yielding import YieldingRoute


def endpoints(runners: Sequence[Runner]) -> list[Endpoint]:
    languages = {
        runner.name: LanguageRoutes(runner) for runner in runners if issubclass(runner.runnable, LanguageModel)
    }

    def generating(new_writer: NewWriter) -> dict[str, Handler]:
        return {name: partial(routes.generate, new_writer) for name, routes in languages.items()}

    def looking_up(lookup: Lookup) -> dict[str, Handler]:
        return {name: partial(routes.look_up, lookup) for name, routes in languages.items()}

    def calling(method: str, handler: Callable[[Runner, Any], Awaitable[Response]]) -> dict[str, Handler]:
        return {runner.name: partial(handler, runner) for runner in runners if method in methods(runner.runnable)}

    return [
        Endpoint("/v1/completions", completions.CompletionBody, generating(completions.TextChoices)),
        Endpoint("/v1/chat/completions", chat.ChatBody, generating(chat.ChatChoices)),
        Endpoint("/v1/responses", ResponsesBody, generating(ResponseWriter)),
        Endpoint("/v1/messages", MessagesBody, generating(MessageWriter)),
        Endpoint("/v1/messages/count_tokens", CountBody, looking_up(count_tokens)),
        Endpoint("/tokenize", tokens.TokenizeBody, looking_up(tokens.tokenize)),
        Endpoint("/detokenize", tokens.DetokenizeBody, looking_up(tokens.detokenize)),
        Endpoint("/v1/embeddings", embeddings.EmbeddingBody, calling("embed", embeddings.embed)),
        Endpoint("/v1/rerank", rerank.RerankBody, calling("score", rerank.rerank)),
        Endpoint("/v2/rerank", rerank.SecondRerankBody, calling("score", rerank.rerank)),
        Endpoint("/rerank", rerank.TeiRerankBody, calling("score", rerank.rerank_as_tei)),
        FormEndpoint("/v1/audio/transcriptions", audio.TranscriptionBody, calling("transcribe", audio.transcribe)),
    ]


def openai_app(runners: Sequence[Runner]) -> Starlette:
    """The routes of OpenAI and others, for `service(..., app=...)`. A runner's name is its model's name.

    A LanguageModel gets the generation routes. A runner with a method `embed(texts)` gets /v1/embeddings, one
    with `score(pairs)` gets those for reranking, and one with `transcribe(files, language, prompt, temperature,
    timestamps)` gets /v1/audio/transcriptions.
    """
    posts = endpoints(runners)
    cards = {runner.name: _model_card(runner.name, posts) for runner in runners}

    async def list_models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(cards.values()), "has_more": False})

    async def show_model(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in cards:
            return error_response(UnknownModel(f"the model {name!r} is not served here"))
        return json_response(cards[name])

    async def show_spec(_: Request) -> Response:
        return json_response(_spec([each for each in posts if each.handlers]))

    routes = [YieldingRoute(each.path, each.serve, methods=["POST"]) for each in posts]
    return Starlette(
        routes=[
            *routes,
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/openapi.json", show_spec),
        ]
    )


def _model_card(name: str, posts: list[Endpoint]) -> dict[str, Any]:
    """With OpenAI's fields and Anthropic's."""
    now = datetime.now(UTC).replace(microsecond=0)
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created": int(now.timestamp()),
        "created_at": now.isoformat(),
        "owned_by": "bentobelt",
        "routes": [each.path for each in posts if name in each.handlers],
    }


def _spec(posts: list[Endpoint]) -> dict[str, Any]:
    schemas, shared = models_json_schema(
        [(each.body, "validation") for each in posts], ref_template="#/components/schemas/{model}"
    )
    responses = {
        "200": {"description": "As in the API that the route comes from"},
        "default": {"description": "An error, in OpenAI's shape or Anthropic's"},
    }
    paths: dict[str, Any] = {"/v1/models": {"get": {"responses": responses}}}
    for each in posts:
        content = {each.media_type: {"schema": schemas[each.body, "validation"]}}
        paths[each.path] = {"post": {"requestBody": {"required": True, "content": content}, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "bentobelt", "version": "1"},
        "paths": paths,
        "components": {"schemas": shared.get("$defs", {})},
    }
