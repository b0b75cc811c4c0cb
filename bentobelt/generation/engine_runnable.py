"""What the Runnables that drive an engine share."""

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from adaptive_batching.tokens.limits import MIN_CHUNK, Limits
from bentobelt import machine
from bentobelt.checkpoints.model import Model, checkpoint_of, find
from bentobelt.engine.messages import Output, Report, Request
from bentobelt.generation.accounting import Account
from bentobelt.generation.inbox import Inbox
from bentobelt.generation.monitor import Monitor
from bentobelt.memory import Need
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.runtime.telemetry import tracing
from bentobelt.settings import Settings

if TYPE_CHECKING:
    import torch

    from bentobelt.engine.loop import Engine
    from bentobelt.generation.builder import EngineBuilder

logger = logging.getLogger(__name__)

LARGE_GPU_BYTES = 40 * 10**9


class EngineRunnable(Runnable):
    """A model with continuous batching. `max_running` is its concurrency."""

    _has_engine = True

    def __init__(self, model: Model | str | None = None) -> None:
        model = model_for(model, self.settings)
        builder = self._builder(self.name, model, self.settings, self.device, self.threads, self._is_reload)
        self._limits = builder.limits
        self._start(replace(builder, memory_budget=self._memory_budget))
        self._inboxes: dict[Request, Inbox] = {}
        self._monitor = Monitor(self.name)

    @classmethod
    def _engine_settings(cls, settings: Settings, device_type: str) -> Settings:
        """Without those that are meant for a language model beside it."""
        return settings.model_copy(update={"draft_model": None, "chat_template": None})

    @classmethod
    def _builder(
        cls, name: str, model: Model, settings: Settings, device: "torch.device", threads: int, is_reload: bool
    ) -> "EngineBuilder":
        from bentobelt.generation.builder import EngineBuilder  # here, since `bentoml serve` needs no torch

        settings = cls._engine_settings(settings, device.type)
        return EngineBuilder(name, checkpoint_of(model), settings, limits_of(settings, device), device, threads)

    def step(self) -> float:
        if report := self._engine.step(self._step_seconds):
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
        self._facts = facts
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
        return cls._builder(spec.name, model, settings, device, threads, spec.is_reload).need()

    @classmethod
    def _model_files(cls, spec: RunnerSpec, settings: Settings) -> Model | None:
        return model_for(spec.init.get("model"), settings) if names_its_model(spec) else None

    def _held_bytes(self) -> int:
        return self._facts.held_bytes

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

    async def _outputs(
        self, requests: Sequence[Request], account: Account | None = None
    ) -> AsyncGenerator[list[tuple[int, Output]], None]:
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
    return isinstance(spec.init.get("model"), Model) or spec.runnable.__init__.__module__.startswith(__package__)


def model_for(model: Model | str | None, settings: Settings) -> Model:
    if isinstance(model, Model):
        return model
    name = model or settings.model
    return find(name, "generation", revision=settings.revision if name == settings.model else None)


def limits_of(settings: Settings, device: "torch.device") -> Limits:
    default_step_tokens = 512
    if device.type != "cpu":  # a step's values take gigabytes, which a small card has better use for
        default_step_tokens = 8192 if machine.total_on_gpu(str(device)) >= LARGE_GPU_BYTES else 2048
    return Limits(
        max_running=settings.max_running,
        max_waiting=settings.max_waiting,
        step_tokens=max(settings.step_tokens or default_step_tokens, settings.max_running + MIN_CHUNK),
        target_gap=settings.target_gap_ms / 1000,
        min_tokens_per_s=settings.min_tokens_per_s,
        fill=settings.fill,
        flush_after=settings.flush_after_s,
    )
