"""What a transcription is asked for, and what it gives. Times are in seconds from the recording's start."""

from collections.abc import Sequence
from dataclasses import dataclass

from typing_extensions import TypedDict


@dataclass(frozen=True)
class SpeechOptions:
    language: str = ""  # a code or a name. With none, it is detected in the first speech
    prompt: str = ""
    temperature: float = 0.0  # at 0 it is raised for a window whose text loops or is unlikely
    timestamps: bool = False  # if not, a segment is a whole window
    words: bool = False
    translate: bool = False  # to English


class Segment(TypedDict):
    """As OpenAI's. The last four are of its whole window."""

    seek: int  # where that starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Word(TypedDict):
    word: str
    start: float
    end: float


class Transcript(TypedDict):
    """Of a recording, or of a part of one. The texts of the parts, joined as they are, give the whole one's."""

    text: str
    seconds: float  # of the recording, as far as it has been read
    language: str | None
    segments: list[Segment]
    words: list[Word]


def joined(parts: Sequence[Transcript]) -> Transcript:
    return Transcript(
        text="".join(part["text"] for part in parts),
        seconds=parts[-1]["seconds"],
        language=next((part["language"] for part in parts if part["language"]), None),
        segments=[segment for part in parts for segment in part["segments"]],
        words=[word for part in parts for word in part["words"]],
    )
