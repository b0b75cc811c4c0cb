"""The Runnable that transcribes with Whisper."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any, cast

from anyio.to_thread import run_sync

from bentobelt.checkpoints.model import Model
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import Overloaded, StartupError
from bentobelt.generation.engine_runnable import EngineRunnable
from bentobelt.generation.speech.transcripts import SpeechOptions, Transcript, joined
from bentobelt.generation.speech.windows import Samples, SpeechWindows, detector_session
from bentobelt.runtime.calls.caller import key_name
from bentobelt.settings import Settings

CPU_SEQUENCES = 16  # which sizes its KV cache, for eight windows. More gain nothing where the encoder takes most time


class SpeechModel(EngineRunnable):
    """Whisper with continuous batching. A subclass adds self-scheduled methods that call `stream_transcript`."""

    def __init__(self, model: Model | str | None = None) -> None:
        from bentobelt.generation.speech.prompter import SpeechPrompter

        super().__init__(model)
        if not isinstance(self._prompter, SpeechPrompter):
            raise StartupError(f"{self.name!r} is not a Whisper model")
        detector_session()
        # No more are read at once than the cache holds, so that each stays encoded from one request to the next.
        self._most_windows = min(self._limits.max_running, self._facts.cache_tokens // self._prompter.context)
        self._windows = asyncio.Semaphore(self._most_windows)
        self._recordings = 0

    @classmethod
    def _engine_settings(cls, settings: Settings, device_type: str) -> Settings:
        """Those for the cache are meant for a language model beside it."""
        running = min(settings.max_running, CPU_SEQUENCES if device_type == "cpu" else math.inf)
        own = {"kv_cache_tokens": None, "kv_cache_dtype": "auto", "max_context": None, "max_running": running}
        return (
            super()._engine_settings(settings, device_type).model_copy(update=own | {"speculation": "off", "fill": 0})
        )

    async def transcript(self, sound: Iterable[Samples], **options: Any) -> Transcript:
        """As `stream_transcript`, but whole."""
        async with aclosing(self.stream_transcript(sound, **options)) as parts:
            return joined([part async for part in parts])

    async def stream_transcript(self, sound: Iterable[Samples], **options: Any) -> AsyncGenerator[Transcript, None]:
        """A part for each window of speech, in order, and a last one with no text. The windows run together.

        `sound` is blocks of mono float32 at 16 kHz, and is read on other threads. The options are `language`, `prompt`,
        `temperature`, `timestamps`, `words` and `translate`.
        """
        from bentobelt.generation.speech.prompter import SpeechPrompter
        from bentobelt.generation.speech.reading import Reading

        prompter = cast(SpeechPrompter, self._prompter)
        reading = Reading(prompter, SpeechOptions(**options), key_name.get(), self._run)
        if self._recordings >= self._limits.max_sequences:
            raise Overloaded(f"the queue is full: {self._limits.max_waiting} recordings are waiting (max_waiting)")
        windows = SpeechWindows(sound, prompter.window_seconds)
        unread = iter(windows)
        begun: deque[asyncio.Task[Transcript]] = deque()
        is_read = has_text = False
        self._recordings += 1
        try:
            while begun or not is_read:
                if begun and (is_read or begun[0].done() or len(begun) >= self._most_windows or self._windows.locked()):
                    part = await begun.popleft()
                    part["text"] = part["text"].rstrip() if has_text else part["text"].strip()
                    has_text = has_text or bool(part["text"])
                    yield part
                    continue
                await self._windows.acquire()
                window = None
                try:
                    window = await run_sync(next, unread, None)
                finally:
                    if is_read := window is None:
                        self._windows.release()
                if window:
                    begun.append(asyncio.create_task(reading.read(window)))
                    begun[-1].add_done_callback(lambda _: self._windows.release())
            yield Transcript(text="", seconds=round(windows.seconds, 3), language=None, segments=[], words=[])
        finally:
            self._recordings -= 1
            for task in begun:
                task.cancel()

    async def _run(self, request: Request) -> Output:
        whole = Output(request)
        async with aclosing(self._outputs([request])) as outputs:
            async for news in outputs:
                for _, output in news:
                    whole.tokens += output.checked().tokens
                    whole.logprobs += output.logprobs
                    whole.cross_scores = output.cross_scores
        return whole
