"""The Runnables that generate text."""

import logging
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.checkpoints.model import Model
from bentobelt.engine.messages import Output, Request, with_adapter
from bentobelt.errors import InvalidRequest, StartupError, Unavailable
from bentobelt.generation.accounting import Account
from bentobelt.generation.catalog import adapters_of
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.engine_runnable import EngineRunnable, model_for
from bentobelt.generation.options import TextOptions
from bentobelt.generation.validation import parse
from bentobelt.lowrank import AdapterWeights
from bentobelt.runtime.calls import caller
from bentobelt.runtime.calls.caller import key_name
from bentobelt.runtime.runnable import method, weighed_by
from bentobelt.settings import Settings

if TYPE_CHECKING:
    import torch

    from bentobelt.generation.builder import EngineBuilder
    from bentobelt.generation.prompter import Prompter

logger = logging.getLogger(__name__)


class LanguageModel(EngineRunnable):
    """A causal language model with continuous batching. `openai_app` serves it, and `max_running` is its concurrency.

    A subclass adds self-scheduled methods that call `stream_text`.
    """

    _takes_adapters = True

    def __init__(self, model: Model | str | None = None) -> None:
        model = model_for(model, self.settings)
        adapters, refusals = _find_adapters(model, self.settings, self._is_reload)
        super().__init__(model)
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

    @classmethod
    def _engine_settings(cls, settings: Settings, device_type: str) -> Settings:
        return settings

    @classmethod
    def _builder(
        cls, name: str, model: Model, settings: Settings, device: "torch.device", threads: int, is_reload: bool
    ) -> "EngineBuilder":
        adapters, _ = _find_adapters(model, settings, is_reload)
        builder = super()._builder(name, model, settings, device, threads, is_reload)
        return replace(builder, adapter_bytes=sum(files.stored_bytes() for files in adapters))

    def _adapter_states(self) -> Mapping[str, Mapping[str, str | None]]:
        return self._adapters

    def _held_bytes(self) -> int:
        return super()._held_bytes() + self._adapter_bytes

    def _set_adapter(self, name: str, weights: AdapterWeights | None, source: Mapping[str, str | None]) -> None:
        self._adapter_bytes = self._engine.set_adapter(name, weights)
        self._adapters = {**self._adapters, name: source}
        self.wake()

    @weighed_by(lambda requests: len(requests))
    @method(self_scheduled=True, route=False)
    async def outputs(self, requests: Sequence[Request]) -> AsyncGenerator[list[tuple[int, Output]], None]:
        """The next outputs, each with its request's index. While they are not read, their requests are paused."""
        if len(requests) > self._limits.max_sequences:
            raise InvalidRequest(f"{len(requests)} sequences are more than max_running and max_waiting together allow")
        if any(request.beams and request.beams.width > self._limits.max_running for request in requests):
            raise InvalidRequest(
                f"num_beams is more than max_running, which is {self._limits.max_running}", "num_beams"
            )
        for adapter in {request.adapter for request in requests if request.adapter}:
            if refusal := self._adapters.get(adapter, {}).get("error"):
                raise Unavailable(refusal)
        usage = caller.usage.get()
        async with aclosing(self._outputs(requests, Account(usage, self.name, requests) if usage else None)) as outputs:
            async for news in outputs:
                yield news

    @method(route=False)
    def prompter(self) -> "Prompter":
        return self._prompter


class TextToTextModel(LanguageModel):
    """An encoder-decoder, such as T5. It continues no text and holds no chat: a prompt is its source."""

    _takes_adapters = False

    @classmethod
    def _engine_settings(cls, settings: Settings, device_type: str) -> Settings:
        return EngineRunnable._engine_settings(settings, device_type)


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
