"""The Runnable that drives the engine."""

import logging
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import anyio

from adaptive_batching.tokens.limits import MIN_CHUNK, Limits
from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.checkpoints.model import Model, checkpoint_of, find
from bentobelt.engine.messages import Output, Report, Request, with_adapter
from bentobelt.errors import InvalidRequest, StartupError, Unavailable
from bentobelt.generation.accounting import Account
from bentobelt.generation.catalog import adapters_of
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.inbox import Inbox
from bentobelt.generation.monitor import Monitor
from bentobelt.generation.options import TextOptions
from bentobelt.generation.validation import parse
from bentobelt.lowrank import AdapterWeights
from bentobelt.memory import Need
from bentobelt.runtime.calls import caller
from bentobelt.runtime.calls.caller import key_name
from bentobelt.runtime.runnable import Runnable, method, weighed_by
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.runtime.telemetry import tracing
from bentobelt.settings import Settings

if TYPE_CHECKING:
    import torch

    from bentobelt.engine.loop import Engine
    from bentobelt.generation.builder import EngineBuilder
    from bentobelt.generation.prompter import Prompter

logger = logging.getLogger(__name__)


class LanguageModel(Runnable):
    """A causal language model with continuous batching. `openai_app` serves it, and `max_running` is its concurrency.

    A subclass adds self-scheduled methods that call `stream_text`.
    """

    _takes_adapters = True

    def __init__(self, model: Model | str | None = None) -> None:
        model = model_for(model, self.settings)
        adapters, refusals = _find_adapters(model, self.settings, self._is_reload)
        builder = _builder(self.name, model, self.settings, self.device, self.threads, adapters)
        self._limits = builder.limits
        self._start(replace(builder, memory_budget=self._memory_budget))
        self._adapter_bytes = 0
        self._adapters: dict[str, Mapping[str, str | None]] = {}  # as `_adapter_states` gives them
        try:
            for files in adapters:
                with _noting_refusal(files.name, refusals, self._is_reload):
                    self._set_adapter(files.name, files.read(), files.source())
        except BaseException:
            self._release()
            raise
        for name, refusal in refusals.items():
            logger.error("%s is served without one of its adapters: %s", self.name, refusal)
            self._adapters[name] = {"error": refusal}
        self._inboxes: dict[Request, Inbox] = {}
        self._monitor = Monitor(self.name)

    async def stream_text(
        self, prompt: str | Sequence[Mapping[str, Any]], *, adapter: str | None = None, **options: Any
    ) -> AsyncGenerator[str, None]:
        """Continue a text, or answer a list of messages. The options are those of the OpenAI routes.

        Reasoning is left out. `adapter` is the name of one of the model's adapters.
        """
        if unusable := options.keys() & {"n", "logprobs", "echo", "tools"}:
            raise InvalidRequest(f"stream_text gives one plain text, so it does not take {min(unusable)}")

        def prepare() -> list[Request]:
            if isinstance(prompt, str):
                return self._prompter.text_requests(prompt, parse(TextOptions, options), key_name.get())
            chat = parse(ChatOptions, {"messages": prompt, **options})
            return self._prompter.chat_requests(chat.conversation(), chat, key_name.get())

        requests = with_adapter(await anyio.to_thread.run_sync(prepare), adapter)
        async with aclosing(self.outputs(requests)) as outputs:
            async for news in outputs:
                if text := "".join(output.checked().text for _, output in news):
                    yield text

    def step(self) -> float:
        if report := self._engine.step():
            self._deliver(report)
            self._monitor.record(report)
        return self._engine.seconds_until_work()

    def _start(self, builder: "EngineBuilder") -> None:
        from bentobelt.generation.process.remote import RemoteEngine

        self._engine: Engine | RemoteEngine
        if self._needs_own_process():
            self._engine = RemoteEngine(builder.build, self.device, self.threads, self.settings.stuck_s)
            self._engine.on_news(lambda: self.wake())
            facts = self._engine.facts
            self._prompter = builder.prompter(facts)
        else:
            built = builder.build()
            facts = built.facts
            self._engine = built.engine
            self._prompter = built.prompter
        self._model_bytes = facts.held_bytes
        self.precision = facts.precision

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
                self.wake()  # for a step whose report shows it
        for output in awaited:
            self._inboxes[output.request].put(output)

    def status(self) -> Mapping[str, Any]:
        return self._monitor.status

    @classmethod
    def _need(cls, spec: RunnerSpec, settings: Settings, device: "torch.device", threads: int) -> Need | None:
        if not names_its_model(spec):
            return None
        model = model_for(spec.init.get("model"), settings)
        adapters, _ = _find_adapters(model, settings, spec.is_reload)
        return _builder(spec.name, model, settings, device, threads, adapters).need()

    @classmethod
    def _model_files(cls, spec: RunnerSpec, settings: Settings) -> Model | None:
        return model_for(spec.init.get("model"), settings) if names_its_model(spec) else None

    def _adapter_states(self) -> Mapping[str, Mapping[str, str | None]]:
        return self._adapters

    def _held_bytes(self) -> int:
        return self._model_bytes + self._adapter_bytes

    def _set_adapter(self, name: str, weights: AdapterWeights | None, source: Mapping[str, str | None]) -> None:
        self._adapter_bytes = self._engine.set_adapter(name, weights)
        self._adapters = {**self._adapters, name: source}
        self.wake()

    def _release(self) -> None:
        from bentobelt.generation.process.remote import RemoteEngine

        if isinstance(self._engine, RemoteEngine):
            self._engine.close()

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
        for adapter in {request.adapter for request in requests if request.adapter}:
            if refusal := self._adapters.get(adapter, {}).get("error"):
                raise Unavailable(refusal)
        usage = caller.usage.get()
        account = Account(usage, self.name, requests) if usage else None
        inbox = Inbox(requests)
        try:
            for request in requests:
                self._inboxes[request] = inbox
                self._engine.add(request)
            self.wake()
            while inbox.unfinished:
                news = await inbox.take()
                if account:
                    account.count(news)
                if trace := tracing.current.get():
                    _, first = news[0]
                    trace.begin(first.queue_seconds)
                yield news
                for request in inbox.caught_up():
                    self._engine.resume(request)
                    self.wake()
        finally:
            for request in requests:
                self._inboxes.pop(request, None)
                self._engine.cancel(request)


def names_its_model(spec: RunnerSpec) -> bool:
    """Whether the argument `model`, or else the setting, says which it loads. A subclass may choose its own."""
    return isinstance(spec.init.get("model"), Model) or spec.runnable.__init__ is LanguageModel.__init__


def model_for(model: Model | str | None, settings: Settings) -> Model:
    if isinstance(model, Model):
        return model
    name = model or settings.model
    return find(name, "generation", revision=settings.revision if name == settings.model else None)


def _find_adapters(model: Model, settings: Settings, is_reload: bool) -> tuple[list[AdapterFiles], dict[str, str]]:
    """Those that can be read, and by name why the others cannot."""
    found: list[AdapterFiles] = []
    refusals: dict[str, str] = {}
    for name, location in settings.adapters.items():
        with _noting_refusal(name, refusals, is_reload):
            found += adapters_of(model, {name: location})
    return found, refusals


@contextmanager
def _noting_refusal(adapter: str, refusals: dict[str, str], is_reload: bool) -> Iterator[None]:
    """A bad adapter stops a start or a change. When a model is loaded for its callers, it fails only its own."""
    try:
        yield
    except StartupError as error:
        if not is_reload:
            raise
        refusals[adapter] = str(error)


def _builder(
    name: str, model: Model, settings: Settings, device: "torch.device", threads: int, adapters: list[AdapterFiles]
) -> "EngineBuilder":
    from bentobelt.generation.builder import EngineBuilder  # here, since `bentoml serve` needs no torch

    adapter_bytes = sum(files.stored_bytes() for files in adapters)
    return EngineBuilder(
        name, checkpoint_of(model), settings, limits_of(settings, device.type), device, threads, adapter_bytes
    )


def limits_of(settings: Settings, device_type: str) -> Limits:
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
