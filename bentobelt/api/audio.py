"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import math
import re
import shutil
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import anyio
from pydantic import Field, InstanceOf, WithJsonSchema, model_validator
from pydantic_core import to_json
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse, Response

from bentobelt.api import rows
from bentobelt.api.body import Body
from bentobelt.api.streams import EventStream
from bentobelt.errors import InvalidRequest
from bentobelt.runtime.runner import Runner, served_model_of
from bentobelt.serving.http import replies

Upload = Annotated[InstanceOf[UploadFile], WithJsonSchema({"type": "string", "format": "binary"})]
Transcript = Mapping[str, Any]
TEXT_FORMATS = ("json", "text")


class TranslationBody(Body):
    file: Upload
    language: str = Field("", max_length=32)  # that is spoken
    prompt: str = Field("", max_length=4096)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1, strict=False)
    timestamp_granularities: list[Literal["segment", "word"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = Field(False, strict=False)

    @model_validator(mode="after")
    def _fits_its_format(self) -> Self:
        if "word" in self.timestamp_granularities and self.response_format != "verbose_json":
            raise ValueError("timestamp_granularities: times of words need the response_format verbose_json")
        if self.stream and self.response_format not in TEXT_FORMATS:
            raise ValueError("stream goes with the response_format json or text")
        return self


class TranscriptionBody(TranslationBody):
    pass


async def transcribe(runner: Runner, body: TranslationBody) -> Response:
    options: dict[str, Any] = {"language": body.language, "prompt": body.prompt, "temperature": body.temperature}
    options["timestamps"] = body.response_format not in TEXT_FORMATS
    translates = not isinstance(body, TranscriptionBody)
    wishes = {
        "words": ("word" in body.timestamp_granularities, "give the times of words"),
        "translate": (translates, "translate"),
    }
    for option, (is_wanted, what) in wishes.items():
        if is_wanted and not rows.takes(runner, "transcribe", option):
            raise InvalidRequest(f"the model {runner.name!r} cannot {what}")
        options |= {option: True} if is_wanted else {}
    if body.stream:
        return EventStream(_events(runner, body.file, options), replies.error_event)
    async with _on_disk(body.file) as file:
        (transcript,) = await runner.transcribe.async_run([file], **options)
    return _reply(transcript, body.response_format, "translate" if translates else "transcribe")


@asynccontextmanager
async def _on_disk(upload: UploadFile) -> AsyncIterator[Path]:
    ending = Path(upload.filename or "").suffix
    async with anyio.TemporaryDirectory() as folder:
        file = Path(folder, "upload" + (ending if re.fullmatch(r"\.[A-Za-z0-9]{1,8}", ending) else ""))
        with file.open("wb") as copy:
            await anyio.to_thread.run_sync(shutil.copyfileobj, upload.file, copy)
        yield file


async def _events(runner: Runner, upload: UploadFile, options: dict[str, Any]) -> AsyncGenerator[bytes, None]:
    text = ""
    async with _on_disk(upload) as file, aclosing(_parts(runner, file, options)) as parts:
        async for part in parts:
            text += part["text"]
            if part["text"]:
                yield replies.event(to_json({"type": "transcript.text.delta", "delta": part["text"]}))
    yield replies.event(to_json({"type": "transcript.text.done", "text": text}))
    yield replies.event(b"[DONE]")


async def _parts(runner: Runner, file: Path, options: dict[str, Any]) -> AsyncGenerator[Transcript, None]:
    """A runner that cannot stream gives one."""
    if "transcribe_parts" in served_model_of(runner).spec.methods:
        async with aclosing(runner.transcribe_parts.async_stream(file, **options)) as parts:
            async for part in parts:
                yield part
    else:
        yield (await runner.transcribe.async_run([file], **options))[0]


def _reply(transcript: Transcript, response_format: str, task: str) -> Response:
    if response_format == "text":
        return PlainTextResponse(transcript["text"] + "\n")
    if response_format == "srt":
        return PlainTextResponse(_cues(transcript["segments"], decimal_mark=","))
    if response_format == "vtt":
        return PlainTextResponse("WEBVTT\n\n" + _cues(transcript["segments"], decimal_mark="."))
    reply = {"text": transcript["text"], "usage": {"type": "duration", "seconds": math.ceil(transcript["seconds"])}}
    if response_format == "verbose_json":
        reply["task"] = task
        reply["language"] = "english" if task == "translate" else transcript["language"] or ""
        reply["duration"] = transcript["seconds"]
        reply["segments"] = [{"id": index, **segment} for index, segment in enumerate(transcript["segments"])]
        reply["words"] = transcript.get("words", [])
    return replies.json_response(reply)


def _cues(segments: Sequence[Mapping[str, Any]], decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"

    cues = []
    for number, segment in enumerate(segments, 1):
        text = " ".join(segment["text"].replace("-->", "->").split())
        cues.append(f"{number}\n{clock(segment['start'])} --> {clock(segment['end'])}\n{text}\n\n")
    return "".join(cues)
