"""The routes of a language model."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync
from pydantic_core import to_json
from starlette.responses import Response

from bentobelt.api.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from bentobelt.api.choices import ChatChoices, TextChoices, usage
from bentobelt.api.events import EventStream
from bentobelt.engine.messages import Output
from bentobelt.generation.options import ChatOptions
from bentobelt.generation.validation import parse
from bentobelt.runtime.caller import key_name
from bentobelt.runtime.runner import Runner
from bentobelt.serving import replies

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

Choices = TextChoices | ChatChoices


class LanguageRoutes:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._known_prompter: Prompter | None = None

    async def complete(self, body: CompletionBody) -> Response:
        choices = await run_sync(TextChoices, body, await self._prompter(), self._runner.name, key_name.get())
        return await self._reply(choices, body)

    async def chat(self, body: ChatBody) -> Response:
        choices = await run_sync(ChatChoices, body, await self._prompter(), self._runner.name, key_name.get())
        return await self._reply(choices, body)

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
        prompter = await self._prompter()
        text = await run_sync(prompter.decode, body.tokens, "tokens")
        return replies.json_response({"prompt": text})

    async def _prompter(self) -> "Prompter":
        if self._known_prompter is None:
            self._known_prompter = await self._runner.prompter.async_run()
        return self._known_prompter

    async def _reply(self, choices: Choices, body: CompletionBody | ChatBody) -> Response:
        if body.stream:
            return EventStream(self._events(choices, body))
        async with aclosing(self._runner.outputs.async_stream(choices.requests)) as stream:
            async for outputs in stream:
                for index, output in outputs:
                    choices.collect(index, output.checked())

        def write() -> Response:
            head = choices.envelope | {"usage": usage(choices.collectors, body.n)}
            return replies.listing(head, "choices", map(choices.take_whole, range(len(choices.requests))))

        if choices.requests[0].top_logprobs is None:
            return write()
        return await run_sync(write)  # logprobs are too slow to write on the event loop

    async def _events(self, choices: Choices, body: CompletionBody | ChatBody) -> AsyncGenerator[bytes, None]:
        with_usage = body.stream_options is not None and body.stream_options.include_usage
        envelope = dict(choices.envelope)
        if with_usage:
            envelope["usage"] = None

        def write(outputs: list[tuple[int, Output]]) -> bytes:
            events = []
            for index, output in outputs:
                for chunk in choices.chunks(index, output.checked()):
                    events.append(replies.event(to_json(envelope | {"choices": [chunk]})))
            return b"".join(events)

        async with aclosing(self._runner.outputs.async_stream(choices.requests)) as stream:
            async for outputs in stream:
                if any(output.prompt_logprobs for _, output in outputs):  # too many to write on the event loop
                    events = await run_sync(write, outputs)
                else:
                    events = write(outputs)
                if events:
                    yield events
        if with_usage:
            yield replies.event(to_json(envelope | {"choices": [], "usage": usage(choices.collectors, body.n)}))
