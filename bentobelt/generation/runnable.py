"""The Runnable that drives the engine."""

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self

import anyio

from adaptive_batching.tokens.limits import MIN_CHUNK, Limits
from bentobelt.checkpoints.model import Model, checkpoint_of, find
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.defaults import read_defaults
from bentobelt.generation.inbox import Inbox
from bentobelt.generation.monitor import Monitor
from bentobelt.generation.options import TextOptions
from bentobelt.generation.template_files import check_renders, read_templates
from bentobelt.generation.validation import parse
from bentobelt.runtime.caller import key_name
from bentobelt.runtime.runnable import Runnable, method, weighed_by
from bentobelt.settings import Settings

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

logger = logging.getLogger(__name__)


class LanguageModel(Runnable):
    """A causal language model with continuous batching. `openai_app` serves it, and `max_running` is its concurrency.

    A subclass adds self-scheduled methods that call `stream_text`.
    """

    def __init__(self, model: Model | str | None = None) -> None:
        from bentobelt.engine.loop import Engine  # `bentoml serve` imports this module too, and needs no torch
        from bentobelt.generation.drafting import MAIN_SHARE, Drafting
        from bentobelt.generation.prompter import Prompter
        from bentobelt.models.loading import Loader, LoadOptions

        settings = self.settings
        if not isinstance(model, Model):
            name = model or settings.model
            model = find(name, "generation", revision=settings.revision if name == settings.model else None)
        checkpoint = checkpoint_of(model)
        limits = _limits(settings, self.device.type)
        options = LoadOptions(
            device=self.device,
            dtype=settings.dtype,
            cache_dtype=settings.kv_cache_dtype,
            threads=self.threads,
            trust_remote_code=settings.trust_remote_code,
            cache_tokens=settings.kv_cache_tokens,
            context=settings.max_context,
            step_tokens=limits.step_tokens,
            sequences=limits.max_running,
            memory_share=MAIN_SHARE if settings.draft_model else 1,
        )
        # All that can refuse the model without its weights comes before they are fetched.
        templates = read_templates(settings.chat_template) if settings.chat_template else None
        loader = Loader(checkpoint, options)
        defaults = read_defaults(checkpoint)
        tokenizer = loader.tokenizer
        if templates:
            tokenizer = tokenizer.with_templates(templates)
            check_renders(tokenizer)
        drafting = Drafting(settings, options, tokenizer)
        loaded = loader.load()
        self._prompter = Prompter(tokenizer, defaults, loaded, shields=not settings.special_tokens_in_messages)
        if self._prompter.chat:
            logger.info("%s writes %s", self.name, self._prompter.chat.template.describe())
        self._engine = Engine(loaded, self._prompter.tokenizer, limits, speculator=drafting.speculator(loaded))
        if loader.progress.has_spoken:
            loader.progress.begin("Warming up")
        self._engine.warm_up()
        self._inboxes: dict[Request, Inbox] = {}
        self._monitor = Monitor(self.name, self._engine.scheduler)

    async def stream_text(self, prompt: str | Sequence[Mapping[str, Any]], **options: Any) -> AsyncGenerator[str, None]:
        """Continue a text, or answer a list of messages. The options are those of the OpenAI routes.

        Reasoning is left out.
        """
        if unusable := options.keys() & {"n", "logprobs", "echo", "tools"}:
            raise InvalidRequest(f"stream_text gives one plain text, so it does not take {min(unusable)}")

        def prepare() -> list[Request]:
            if isinstance(prompt, str):
                return self._prompter.text_requests(prompt, parse(TextOptions, options), key_name.get())
            chat = parse(ChatOptions, {"messages": prompt, **options})
            return self._prompter.chat_requests(chat.conversation(), chat, key_name.get())

        requests = await anyio.to_thread.run_sync(prepare)
        async with aclosing(self.outputs(requests)) as outputs:
            async for news in outputs:
                if text := "".join(output.checked().text for _, output in news):
                    yield text

    def step(self) -> float:
        report = self._engine.step()
        awaited = [output for output in report.outputs if output.request in self._inboxes]
        # Check for slow readers before adding this step's outputs, which alone could look like a backlog.
        for output in awaited:
            inbox = self._inboxes[output.request]
            if inbox.is_behind:
                inbox.paused.append(output.request)
                self._engine.pause(output.request)
        for output in awaited:
            self._inboxes[output.request].put(output)
        self._monitor.record(report)
        return self._engine.seconds_until_work()

    def status(self) -> Mapping[str, Any]:
        return self._monitor.status

    @classmethod
    def _reconcile_replicas(cls, instances: Sequence[Self]) -> None:
        """Each sized its cache from the memory that it found free, but a request must fit whichever it is sent to."""
        prompters = [each._prompter for each in instances]
        context = min(prompter.context for prompter in prompters)
        if any(prompter.context > context for prompter in prompters):
            logger.info("The replicas of %s all keep to the least of their contexts, %d", instances[0].name, context)
        for prompter in prompters:
            prompter.context = context

    @method(route=False)
    def prompter(self) -> "Prompter":
        return self._prompter

    @weighed_by(lambda requests: len(requests))
    @method(self_scheduled=True, route=False)
    async def outputs(self, requests: Sequence[Request]) -> AsyncGenerator[list[tuple[int, Output]], None]:
        """The next outputs, each with its request's index. While they are not read, their requests are paused."""
        if len(requests) > self._engine.scheduler.limits.max_sequences:
            raise InvalidRequest(f"{len(requests)} sequences are more than max_running and max_waiting together allow")
        inbox = Inbox(requests)
        try:
            for request in requests:
                self._inboxes[request] = inbox
                self._engine.add(request)
            self.stir()
            while inbox.unfinished:
                yield await inbox.take()
                for request in inbox.caught_up():
                    self._engine.resume(request)
                    self.stir()
        finally:
            for request in requests:
                self._inboxes.pop(request, None)
                self._engine.cancel(request)


def _limits(settings: Settings, device_type: str) -> Limits:
    default_step_tokens = 512 if device_type == "cpu" else 8192
    return Limits(
        max_running=settings.max_running,
        max_waiting=settings.max_waiting,
        step_tokens=max(settings.step_tokens or default_step_tokens, settings.max_running + MIN_CHUNK),
        target_gap=settings.target_gap_ms / 1000,
        min_tokens_per_s=settings.min_tokens_per_s,
        fill=settings.fill,
        flush_after=settings.flush_after_s,
    )
