"""POST /v1/audio/transcriptions."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from pydantic import Field, InstanceOf, WithJsonSchema
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse, Response

from bentobelt.api.body import Body
from bentobelt.runtime.runner import Runner
from bentobelt.serving.http.replies import json_response

Upload = Annotated[InstanceOf[UploadFile], WithJsonSchema({"type": "string", "format": "binary"})]
Segments = Sequence[Mapping[str, Any]]


class TranscriptionBody(Body):
    file: Upload
    language: str = Field("", max_length=32)
    prompt: str = Field("", max_length=4096)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1, strict=False)
    timestamp_granularities: list[Literal["segment"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: Literal["false"] = "false"


async def transcribe(runner: Runner, body: TranscriptionBody) -> Response:
    ending = Path(body.file.filename or "").suffix
    async with anyio.TemporaryDirectory() as folder:
        file = anyio.Path(folder, "upload" + (ending if re.fullmatch(r"\.[A-Za-z0-9]{1,8}", ending) else ""))
        await file.write_bytes(await body.file.read())
        (transcript,) = await runner.transcribe.async_run(
            [Path(file)],
            language=body.language,
            prompt=body.prompt,
            temperature=body.temperature,
            timestamps=body.response_format not in ("json", "text"),
        )
    return _reply(transcript, body.response_format)


def _reply(transcript: Mapping[str, Any], response_format: str) -> Response:
    if response_format == "text":
        return PlainTextResponse(transcript["text"] + "\n")
    if response_format == "srt":
        return PlainTextResponse(_cues(transcript["segments"], decimal_mark=","))
    if response_format == "vtt":
        return PlainTextResponse("WEBVTT\n\n" + _cues(transcript["segments"], decimal_mark="."))
    reply = {"text": transcript["text"], "usage": {"type": "duration", "seconds": math.ceil(transcript["seconds"])}}
    if response_format == "verbose_json":
        reply["task"] = "transcribe"
        reply["language"] = transcript["language"] or ""
        reply["duration"] = transcript["seconds"]
        reply["segments"] = [{"id": index, **segment} for index, segment in enumerate(transcript["segments"])]
    return json_response(reply)


def _cues(segments: Segments, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"

    cues = []
    for number, segment in enumerate(segments, 1):
        text = " ".join(segment["text"].replace("-->", "->").split())
        cues.append(f"{number}\n{clock(segment['start'])} --> {clock(segment['end'])}\n{text}\n\n")
    return "".join(cues)
