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

from bentobelt.api import audio, chat, completions, embeddings, language, rerank, tokens
from bentobelt.api.body import Body
from bentobelt.api.changes import ModelChanges, Runnables
from bentobelt.api.directory import Directory, Served, Serves
from bentobelt.api.messages.body import CountBody, MessagesBody
from bentobelt.api.messages.reply import MessageWriter, count_tokens
from bentobelt.api.responses.body import ResponsesBody
from bentobelt.api.responses.reply import ResponseWriter, refusal_events
from bentobelt.api.route import FormRoute, PostRoute
from bentobelt.errors import UnknownModel
from bentobelt.generation.runnable import LanguageModel, TextToTextModel
from bentobelt.runtime.runner import Runner, served_model_of
from bentobelt.serving.http.replies import error_response, json_response
from bentobelt.serving.http.route_overrides import OverridableRoute

Call = Callable[[Runner, Any], Awaitable[Response]]


def post_routes(directory: Directory) -> list[PostRoute]:
    def is_language_model(runner: Runner) -> bool:
        return issubclass(runner.runnable, LanguageModel)

    def chats(runner: Runner) -> bool:
        return is_language_model(runner) and not issubclass(runner.runnable, TextToTextModel)

    def generating(
        path: str,
        body: type[Body],
        new_writer: language.NewWriter,
        refusal: language.Refusal | None = None,
        serves: Serves = chats,
    ) -> PostRoute:
        return PostRoute(path, body, partial(language.generate, new_writer, refusal), serves, directory)

    def looking_up(
        path: str, body: type[Body], lookup: language.Lookup, serves: Serves = is_language_model
    ) -> PostRoute:
        return PostRoute(path, body, partial(language.look_up, lookup), serves, directory)

    def calling(path: str, body: type[Body], method: str, call: Call, kind: type[PostRoute] = PostRoute) -> PostRoute:
        def has_method(runner: Runner) -> bool:
            return method in served_model_of(runner).spec.methods

        return kind(path, body, lambda served, parsed: call(served.runner, parsed), has_method, directory)

    return [
        generating("/v1/completions", completions.CompletionBody, completions.TextChoices, serves=is_language_model),
        generating("/v1/chat/completions", chat.ChatBody, chat.ChatChoices),
        generating("/v1/responses", ResponsesBody, ResponseWriter, refusal_events),
        generating("/v1/messages", MessagesBody, MessageWriter),
        looking_up("/v1/messages/count_tokens", CountBody, count_tokens, chats),
        looking_up("/tokenize", tokens.TokenizeBody, tokens.tokenize),
        looking_up("/detokenize", tokens.DetokenizeBody, tokens.detokenize),
        calling("/v1/embeddings", embeddings.EmbeddingBody, "embed", embeddings.embed),
        calling("/v1/rerank", rerank.RerankBody, "score", rerank.rerank),
        calling("/v2/rerank", rerank.SecondRerankBody, "score", rerank.rerank),
        calling("/rerank", rerank.TeiRerankBody, "score", rerank.rerank_as_tei),
        calling("/v1/audio/transcriptions", audio.TranscriptionBody, "transcribe", audio.transcribe, FormRoute),
        calling("/v1/audio/translations", audio.TranslationBody, "transcribe", audio.transcribe, FormRoute),
    ]


def openai_app(runners: Sequence[Runner], runnables: Runnables | None = None) -> Starlette:
    """The routes of OpenAI and others, for `service(..., app=...)`. A runner's name is its model's name.

    A LanguageModel gets the generation routes. A runner with a method `embed(texts)` gets /v1/embeddings, one
    with `score(pairs)` gets those for reranking, and one with `transcribe(files, language, prompt, temperature,
    timestamps)` gets those for audio.

    `runnables` are by task, for the models that are added while it serves. Each is a class, or a function from a Model
    to one. By default they are those of `runners`.
    """
    directory = Directory(runners)
    posts = post_routes(directory)
    created = datetime.now(UTC).replace(microsecond=0)

    def has_route(runner: Runner) -> bool:
        return any(each.serves(runner) for each in posts)

    async def list_models(_: Request) -> Response:
        cards = [_model_card(served, posts, created) for served in directory.served()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    async def show_model(request: Request) -> Response:
        name = request.path_params["name"]
        if served := directory.find(name):
            return json_response(_model_card(served, posts, created))
        return error_response(UnknownModel(f"the model {name!r} is not served here"))

    async def show_spec(_: Request) -> Response:
        return json_response(_spec([each for each in posts if any(directory.served(each.serves))]))

    routes = [OverridableRoute(each.path, each.serve, methods=["POST"]) for each in posts]
    app = Starlette(
        routes=[
            *routes,
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/openapi.json", show_spec),
        ]
    )
    app.state.bentobelt_changes = partial(ModelChanges, directory, runnables or {}, has_route)
    return app


def _model_card(served: Served, posts: list[PostRoute], created: datetime) -> dict[str, Any]:
    """With OpenAI's fields and Anthropic's, vLLM's `parent` of an adapter, and the checkpoint that it serves."""
    model = served_model_of(served.runner)
    source = model.adapter_states.get(served.adapter, {}) if served.adapter else model.source
    return {
        "id": served.name,
        "object": "model",
        "type": "model",
        "display_name": served.name,
        "lifecycle": "active",
        "created": int(created.timestamp()),
        "created_at": created.isoformat(),
        "owned_by": "bentobelt",
        "parent": served.runner.name if served.adapter else None,
        **{name: source.get(name) for name in ("location", "commit", "digest")},
        "routes": [each.path for each in posts if each.serves(served.runner)],
    }


def _spec(posts: list[PostRoute]) -> dict[str, Any]:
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
