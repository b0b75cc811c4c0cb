"""The Runnable that drives the engine."""

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self

import anyio

from adaptive_batching.tokens.limits import MIN_CHUNK, Limits
from bentobelt.checkpoints.model import Model, checkpoint_of, find
from bentobelt.engine.messages import Output, Report, Request
from bentobelt.errors import InvalidRequest
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.inbox import Inbox
from bentobelt.generation.monitor import Monitor
from bentobelt.generation.options import TextOptions
from bentobelt.generation.validation import parse
from bentobelt.runtime import tracing
from bentobelt.runtime.caller import key_name
from bentobelt.runtime.runnable import Runnable, method, weighed_by
from bentobelt.settings import Settings

if TYPE_CHECKING:
    from bentobelt.engine.loop import Engine
    from bentobelt.generation.prompter import Prompter

logger = logging.getLogger(__name__)


class LanguageModel(Runnable):
    """A causal language model with continuous batching. `openai_app` serves it, and `max_running` is its concurrency.

    A subclass adds self-scheduled methods that call `stream_text`.
    """

    def __init__(self, model: Model | str | None = None) -> None:
        settings = self.settings
        if not isinstance(model, Model):
            name = model or settings.model
            model = find(name, "generation", revision=settings.revision if name == settings.model else None)
        self._limits = _limits(settings, self.device.type)
        self._start(model)
        self._inboxes: dict[Request, Inbox] = {}
        self._monitor = Monitor(self.name)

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
        if report := self._engine.step():
            self._deliver(report)
            self._monitor.record(report)
        return self._engine.seconds_until_work()

    def _start(self, model: Model) -> None:
        # Here, since `bentoml serve` imports this module too, and needs no torch.
        from bentobelt.generation.blueprint import Blueprint
        from bentobelt.generation.process.remote import RemoteEngine

        blueprint = Blueprint(self.name, checkpoint_of(model), self.settings, self._limits, self.device, self.threads)
        self._engine: Engine | RemoteEngine
        if self._needs_own_process():
            self._engine = RemoteEngine(blueprint.build, self.device, self.threads, self.settings.stuck_s)
            self._engine.on_news(lambda: self.stir())
            self._prompter = blueprint.prompter(self._engine.facts)
        else:
            built = blueprint.build()
            self._engine = built.engine
            self._prompter = built.prompter

    def _needs_own_process(self) -> bool:
        """The engines of several GPUs would wait for one interpreter's lock."""
        import torch

        return self.device.type == "cuda" and torch.cuda.device_count() > 1

    def _deliver(self, report: Report) -> None:
        awaited = [output for output in report.outputs if output.request in self._inboxes]
        # Check for slow readers before adding this step's outputs, which alone could look like a backlog.
        for output in awaited:
            inbox = self._inboxes[output.request]
            if inbox.is_behind:
                inbox.paused.append(output.request)
                self._engine.pause(output.request)
                self.stir()  # for a step whose report shows it
        for output in awaited:
            self._inboxes[output.request].put(output)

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
        if len(requests) > self._limits.max_sequences:
            raise InvalidRequest(f"{len(requests)} sequences are more than max_running and max_waiting together allow")
        inbox = Inbox(requests)
        try:
            for request in requests:
                self._inboxes[request] = inbox
                self._engine.add(request)
            self.stir()
            while inbox.unfinished:
                news = await inbox.take()
                if trace := tracing.current.get():
                    _, first = news[0]
                    trace.begin(first.queue_seconds)
                yield news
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
