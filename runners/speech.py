"""Speech to text with Whisper or a CTC model, through transformers' pipeline."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

import anyio
from pydantic import Field
from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import load_network, load_part, require
from runners.sound import read_sound

WINDOW_SECONDS = 30
MAX_PROMPT_TOKENS = 160  # the last ones. With a window's own, they must fit Whisper's 448
# Small files run together, and a large one alone.
BATCHING = bentobelt.Batching(max_size=8, length=lambda file: file.stat().st_size + 2**16, max_padded=2**22)

share_device: ContextVar[Callable[[None], None]] = ContextVar("share_device")


class Segment(TypedDict):
    start: float
    end: float
    text: str


class Transcript(TypedDict):
    text: str
    seconds: float
    language: str | None  # with timestamps, from a model of several
    segments: list[Segment]


def transcript_of(found: dict[str, Any], seconds: float, timestamps: bool) -> Transcript:
    chunks = found.get("chunks", []) if timestamps else []
    segments = []
    for chunk in chunks:
        start, end = chunk["timestamp"]
        segments.append(Segment(start=start or 0, end=min(end or seconds, seconds), text=chunk["text"].strip()))
    language = chunks[0].get("language") if chunks else None
    return Transcript(text=found["text"].strip(), seconds=seconds, language=language, segments=segments)


class Transcription(bentobelt.Runnable):
    def __init__(self, model: bentobelt.Model) -> None:
        import transformers

        require("av", "audio", model)
        self.is_whisper = load_part(self, model, "AutoConfig").model_type == "whisper"
        tokenizer = load_part(self, model, "AutoTokenizer")
        extractor = load_part(self, model, "AutoFeatureExtractor")
        network = load_network(self, model, "AutoModelForSpeechSeq2Seq" if self.is_whisper else "AutoModelForCTC")
        self.rate = extractor.sampling_rate
        self.pipeline: Any = transformers.pipeline(
            "automatic-speech-recognition",
            network,
            tokenizer=tokenizer,
            feature_extractor=extractor,
            device=self.device,
        )
        encoder = network.get_encoder() if self.is_whisper else network
        encoder.register_forward_pre_hook(lambda *_: share_device.get()(None))

    @bentobelt.method(batch=BATCHING, concurrency=2)
    async def transcribe(
        self,
        files: Annotated[list[Path], Field(max_length=8, json_schema_extra={"uploads_only": True})],
        language: Annotated[str, Field(max_length=32)] = "",
        prompt: Annotated[str, Field(max_length=4096)] = "",
        temperature: Annotated[float, Field(ge=0, le=1)] = 0,
        timestamps: bool = False,
    ) -> list[Transcript]:
        """What is said in each file. Other work gets a turn before each 30 seconds of it."""
        options = self.options(language, prompt, temperature)
        clips = [await anyio.to_thread.run_sync(read_sound, file, self.rate) for file in files]
        transcripts: list[Transcript] = []

        def work(emit: Callable[[None], None]) -> None:
            share_device.set(emit)
            are_short = max(map(len, clips)) <= WINDOW_SECONDS * self.rate
            for group in [clips] if are_short and self.is_whisper else [[clip] for clip in clips]:
                transcripts.extend(self.recognize(group, timestamps, options))

        for _ in bentobelt.stream_callbacks(work):
            await asyncio.sleep(0.001)
        return transcripts

    def options(self, language: str, prompt: str, temperature: float) -> dict[str, Any]:
        """For `generate`."""
        options: dict[str, Any] = {}
        if not self.is_whisper:
            if prompt or temperature:
                raise bentobelt.InvalidRequest("this model takes no prompt and no temperature")
            return options
        languages = getattr(self.pipeline.model.generation_config, "lang_to_id", None) or {"<|en|>": None}
        if language and f"<|{language.lower()}|>" not in languages:
            raise bentobelt.InvalidRequest(
                f"language: this model knows no {language!r}; use a code like en", "language"
            )
        if language and len(languages) > 1:
            options |= {"language": language.lower(), "task": "transcribe"}
        if temperature:
            options |= {"temperature": temperature, "num_beams": 1}
        if prompt:
            options["prompt_ids"] = self.prompt_tokens(prompt)
        return options

    def prompt_tokens(self, prompt: str) -> Any:
        import torch

        tokenizer = self.pipeline.tokenizer
        tokens = tokenizer.encode(" " + prompt.strip().replace("<|", "< |"), add_special_tokens=False)
        start = tokenizer.convert_tokens_to_ids("<|startofprev|>")
        return torch.tensor([start, *tokens[-MAX_PROMPT_TOKENS:]], device=self.device)

    def recognize(self, clips: list[Any], timestamps: bool, options: dict[str, Any]) -> list[Transcript]:
        is_long = len(clips[0]) > WINDOW_SECONDS * self.rate
        arguments: dict[str, Any]
        if self.is_whisper:
            arguments = {"return_timestamps": timestamps or is_long, "generate_kwargs": dict(options)}
            if timestamps and getattr(self.pipeline.model.generation_config, "is_multilingual", False):
                arguments["return_language"] = True
        else:
            arguments = {
                "chunk_length_s": WINDOW_SECONDS * is_long,
                "return_timestamps": "word" if timestamps else None,
            }
        results = self.pipeline(clips, batch_size=len(clips), **arguments)
        return [
            transcript_of(found, len(clip) / self.rate, timestamps) for clip, found in zip(clips, results, strict=True)
        ]
