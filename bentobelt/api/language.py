"""The routes of a language model."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from anyio.to_thread import run_sync
from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bentobelt.api.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from bentobelt.api.choices import ChatChoices, Json, TextChoices, usage
from bentobelt.engine.messages import Output
from bentobelt.generation.options import ChatOptions, parse
from bentobelt.runtime.caller import key_name
from bentobelt.runtime.runner import Runner
from bentobelt.serving import replies

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter


class EventStream(Response):
    """The headers wait for the first event, so that whatever fails before it still gets its own status."""

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            try:
                first = await anext(events)
            except Exception as error:
                return await replies.error_response(error)(scope, receive, send)
            headers = [
                (b"content-type", b"text/event-stream"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            last = replies.event(b"[DONE]")
            try:
                async for event in events:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
            except Exception as error:
                last = replies.error_event(error)
        await send({"type": "http.response.body", "body": last})


class LanguageRoutes:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._known_prompter: Prompter | None = None

    async def complete(self, body: CompletionBody) -> Response:
        return await self._reply(body, TextChoices)

    async def chat(self, body: ChatBody) -> Response:
        return await self._reply(body, ChatChoices)

    async def tokenize(self, body: TokenizeBody) -> Response:
        prompter = await self._prompter()

        def encode() -> list[int]:
            if body.prompt is not None:
                return prompter.encode(body.prompt, body.add_special_tokens)
            options = parse(ChatOptions, {"messages": body.messages, "tools": body.tools})
            return prompter.encode(prompter.template.render(options), add_special=False, param="messages")

        tokens = await run_sync(encode)
        return replies.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": prompter.context})

    async def detokenize(self, body: DetokenizeBody) -> Response:
        return replies.json_response({"prompt": await run_sync((await self._prompter()).decode, body.tokens, "tokens")})

    async def _prompter(self) -> "Prompter":
        self._known_prompter = self._known_prompter or await self._runner.prompter.async_run()
        return self._known_prompter

    async def _reply(self, body: Any, kind: Callable[..., TextChoices | ChatChoices]) -> Response:
        choices = await run_sync(kind, body, await self._prompter(), self._runner.name, key_name.get())
        if body.stream:
            return EventStream(self._events(choices, body))
        async with aclosing(self._runner.outputs.async_stream(choices.requests)) as outputs:
            async for news in outputs:
                for index, output in news:
                    choices.collect(index, output.checked())

        def whole() -> Response:
            listed = map(choices.whole, range(len(choices.requests)))
            return replies.listing(choices.envelope | {"usage": usage(choices.collectors, body.n)}, "choices", listed)

        return whole() if choices.requests[0].top_logprobs is None else await run_sync(whole)

    async def _events(
        self, choices: TextChoices | ChatChoices, body: CompletionBody | ChatBody
    ) -> AsyncGenerator[bytes, None]:
        with_usage = body.stream_options and body.stream_options.include_usage
        envelope: Json = choices.envelope | ({"usage": None} if with_usage else {})

        def encode(news: list[tuple[int, Output]]) -> bytes:
            chunks = (chunk for index, output in news for chunk in choices.chunks(index, output.checked()))
            return b"".join(replies.event(to_json(envelope | {"choices": [chunk]})) for chunk in chunks)

        async with aclosing(self._runner.outputs.async_stream(choices.requests)) as outputs:
            async for news in outputs:
                is_long = any(output.prompt_logprobs for _, output in news)
                if events := await run_sync(encode, news) if is_long else encode(news):
                    yield events
        if with_usage:
            yield replies.event(to_json(envelope | {"choices": [], "usage": usage(choices.collectors, body.n)}))
