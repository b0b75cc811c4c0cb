"""Speech to text: Whisper with continuous batching, or a CTC model such as wav2vec2 through transformers' pipeline."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

import anyio
from pydantic import Field

import bentobelt
from runners.pretrained import follow_dtype, load_network, load_part, require
from runners.sound import RATE, read_sound

Files = Annotated[list[Path], Field(max_length=8, json_schema_extra={"uploads_only": True})]
Language = Annotated[str, Field(max_length=32)]
Prompt = Annotated[str, Field(max_length=4096)]
Temperature = Annotated[float, Field(ge=0, le=1)]

share_device: ContextVar[Callable[[None], None]] = ContextVar("share_device", default=lambda _: None)


def transcription_for(model: bentobelt.Model) -> type[bentobelt.Runnable]:
    return Whisper if model.is_tuned_encoder_decoder else Ctc


def require_audio(model: bentobelt.Model) -> None:
    for module in ("av", "onnxruntime", "silero_vad"):
        require(module, "audio", model)


class Whisper(bentobelt.SpeechModel):
    def __init__(self, model: bentobelt.Model) -> None:
        require_audio(model)
        super().__init__(model)

    @bentobelt.method(self_scheduled=True)
    async def transcribe(
        self,
        files: Files,
        language: Language = "",
        prompt: Prompt = "",
        temperature: Temperature = 0,
        timestamps: bool = False,
        words: bool = False,
        translate: bool = False,
    ) -> list[bentobelt.Transcript]:
        """What is said in each file."""
        options = {"language": language, "prompt": prompt, "temperature": temperature, "translate": translate}
        return [
            await self.transcript(read_sound(file), timestamps=timestamps, words=words, **options) for file in files
        ]

    @bentobelt.method(self_scheduled=True, route=False)
    async def transcribe_parts(self, file: Path, **options: Any) -> AsyncIterator[bentobelt.Transcript]:
        async with aclosing(self.stream_transcript(read_sound(file), **options)) as parts:
            async for part in parts:
                yield part


class Ctc(bentobelt.Runnable):
    def __init__(self, model: bentobelt.Model) -> None:
        import transformers

        require_audio(model)
        tokenizer = load_part(self, model, "AutoTokenizer")
        extractor = load_part(self, model, "AutoFeatureExtractor")
        if extractor.sampling_rate != RATE:
            raise bentobelt.StartupError(f"{model.name!r} takes sound at {extractor.sampling_rate} Hz, and not {RATE}")
        network = load_network(self, model, "AutoModelForCTC")
        self.pipeline: Any = transformers.pipeline(
            "automatic-speech-recognition",
            network,
            tokenizer=tokenizer,
            feature_extractor=extractor,
            device=self.device,
        )
        for name, module in network.named_modules():
            if name.rpartition(".")[2].isdigit():  # a layer, before which other work gets a turn
                module.register_forward_pre_hook(lambda *_: share_device.get()(None))
        follow_dtype(self, network)

    @bentobelt.method(concurrency=2)
    async def transcribe(
        self,
        files: Files,
        language: Language = "",
        prompt: Prompt = "",
        temperature: Temperature = 0,
        timestamps: bool = False,
        words: bool = False,
    ) -> list[dict[str, Any]]:
        """What is said in each file. Each word is a segment."""
        if prompt or temperature:
            raise bentobelt.InvalidRequest("this model takes no prompt and no temperature")
        return [await self.read(file, timestamps or words) for file in files]

    async def read(self, file: Path, is_timed: bool) -> dict[str, Any]:
        windows = bentobelt.SpeechWindows(read_sound(file))
        unread = iter(windows)
        words = []
        while window := await anyio.to_thread.run_sync(next, unread, None):
            for found in await self.recognize(window.samples):
                start, end = (round(window.start + float(time), 2) for time in found["timestamp"])
                words.append({"word": found["text"], "start": start, "end": end})
        text = " ".join(word["word"] for word in words)
        words = words if is_timed else []
        segments = [{"start": word["start"], "end": word["end"], "text": word["word"]} for word in words]
        return {"text": text, "seconds": windows.seconds, "language": None, "segments": segments, "words": words}

    async def recognize(self, samples: Any) -> list[dict[str, Any]]:
        words: list[dict[str, Any]] = []

        def work(emit: Callable[[None], None]) -> None:
            share_device.set(emit)
            words.extend(self.pipeline(samples, return_timestamps="word")["chunks"])

        for _ in bentobelt.stream_callbacks(work):
            await anyio.sleep(0.001)
        return words
