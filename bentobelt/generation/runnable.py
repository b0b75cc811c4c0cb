"""The Runnable that drives the engine."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import anyio

from adaptive_batching.step import MIN_CHUNK, Limits
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.monitor import Monitor
from bentobelt.generation.options import ChatOptions, TextOptions, parse
from bentobelt.models import files
from bentobelt.runtime.replies import key_name
from bentobelt.runtime.runnable import Runnable, method

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter


class LanguageModel(Runnable):
    """A causal language model with continuous batching. `openai_app` serves it, and `max_running` is its concurrency.

    A subclass adds self-scheduled methods that call `stream_text`.
    """

    def __init__(self, model: files.Model | str | None = None) -> None:
        from bentobelt.engine.loop import Engine  # `bentoml serve` imports this module too, and needs no torch
        from bentobelt.generation.prompter import Prompter
        from bentobelt.models.loading import LoadOptions, load

        settings = self.settings
        location = (
            model if isinstance(model, files.Model) else files.find(model or settings.model, "generation")
        ).location
        step_tokens = max(
            settings.step_tokens or (512 if self.device.type == "cpu" else 8192), settings.max_running + MIN_CHUNK
        )
        sizes = settings.kv_cache_tokens, settings.max_context, step_tokens, settings.max_running
        loaded = load(
            location, LoadOptions(self.device, settings.dtype, self.threads, settings.trust_remote_code, *sizes)
        )
        pacing = settings.target_gap_ms / 1000, settings.min_tokens_per_s, settings.fill, settings.flush_after_s
        self._prompter = Prompter(location, loaded, settings.trust_remote_code)
        self._engine = Engine(
            loaded, self._prompter.tokenizer, Limits(settings.max_running, settings.max_waiting, step_tokens, *pacing)
        )
        self._engine.warm_up()
        self._inboxes: dict[Request, tuple[int, asyncio.Queue[tuple[int, Output]]]] = {}
        self._monitor = Monitor(self.name, self._engine.scheduler)

    async def stream_text(self, prompt: str | Sequence[Mapping[str, Any]], **options: Any) -> AsyncGenerator[str, None]:
        """Continue a text, or answer a list of messages. The options are those of the OpenAI routes."""
        if unusable := options.keys() & {"n", "logprobs", "echo", "tools"}:
            raise InvalidRequest(f"stream_text gives one plain text, so it does not take {min(unusable)}")

        def prepare() -> list[Request]:
            if isinstance(prompt, str):
                return self._prompter.text_requests(prompt, parse(TextOptions, options), key_name.get())
            return self._prompter.chat_requests(parse(ChatOptions, {"messages": prompt, **options}), key_name.get())

        async with aclosing(self.outputs(await anyio.to_thread.run_sync(prepare))) as outputs:
            async for news in outputs:
                if text := "".join(output.checked().text for _, output in news):
                    yield text

    def step(self) -> float:
        report = self._engine.step()
        for output in report.outputs:
            if output.request in self._inboxes:
                index, inbox = self._inboxes[output.request]
                inbox.put_nowait((index, output))
        self._monitor.record(report)
        return self._engine.rest()

    def status(self) -> Mapping[str, Any]:
        return self._monitor.status

    @method(route=False)
    def prompter(self) -> "Prompter":
        return self._prompter

    @method(self_scheduled=True, route=False)
    async def outputs(self, requests: Sequence[Request]) -> AsyncGenerator[list[tuple[int, Output]], None]:
        """The outputs since the last were read, each with its request's index. `max_tokens` bounds how many wait."""
        limits, unfinished = self._engine.scheduler.limits, len(requests)
        if unfinished > limits.max_running + limits.max_waiting:
            raise InvalidRequest(f"{unfinished} sequences are more than max_running and max_waiting together allow")
        inbox: asyncio.Queue[tuple[int, Output]] = asyncio.Queue()
        try:
            for index, request in enumerate(requests):
                self._inboxes[request] = index, inbox
                self._engine.add(request)
            self.stir()
            while unfinished:
                news = [await inbox.get()]
                news += [inbox.get_nowait() for _ in range(inbox.qsize())]
                unfinished -= sum(bool(output.finish or output.error) for _, output in news)
                yield news
        finally:
            for request in requests:
                self._inboxes.pop(request, None)
                self._engine.cancel(request)
