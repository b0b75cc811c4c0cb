"""A sound file as the samples that a player would play, through FFmpeg's libraries."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import bentobelt

MAX_SECONDS = 1800
MIN_SECONDS = 0.1
MAX_JOINED_FILES = 1024
# FFmpeg's readers. Any other could be a playlist, which opens what it names.
READERS = "aac,aiff,amr,asf,avi,caf,flac,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
OPTIONS = {"format_whitelist": READERS, "protocol_whitelist": "none"}
# How a file starts, in each format whose reader would stop where a second one has been appended.
STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        rb"(?:OggS\x00\x02\x00{8}.{0,256}?(?=OggS))+",  # a first page for each of its streams
        rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",
        rb"\x00\x00\x00.ftyp",
    )
]
MIXED_SECONDS = 10  # at a time, for which a channel's phase is judged
OPPOSED = -0.3  # the correlation under which a channel is taken to be inverted


def read_sound(file: Path, rate: int) -> Any:
    """Mono float32, at this rate. Its content tells its format, and not its name."""
    import numpy as np

    frames = _within_limit(frame for part in _joined_files(file.read_bytes()) for frame in _frames(part))
    pieces = [
        _mono(block)
        for _, alike in itertools.groupby(frames, lambda each: (each.sample_rate, each.format.name, each.layout.name))
        for block in _blocks(_resampled(alike, rate), MIXED_SECONDS * rate)
    ]
    if not pieces:
        raise bentobelt.InvalidRequest("the file is damaged, or holds no sound in a known format", "file")
    samples = np.concatenate(pieces)
    if len(samples) < MIN_SECONDS * rate:
        raise bentobelt.InvalidRequest(f"the sound is shorter than {MIN_SECONDS} s", "file")
    return samples


def _joined_files(data: bytes) -> list[bytes]:
    start = next((each for each in STARTS if each.match(data)), None)
    places = [found.start() for found in itertools.islice(start.finditer(data), MAX_JOINED_FILES + 1)] if start else [0]
    if len(places) > MAX_JOINED_FILES:
        raise bentobelt.InvalidRequest(f"the file is joined from more than the limit of {MAX_JOINED_FILES}", "file")
    return [data[begin:end] for begin, end in itertools.pairwise([*places, len(data)])]


def _frames(data: bytes) -> Iterator[Any]:
    """As a player does, it skips a packet that cannot be decoded, and ends where the file can be read no further."""
    import av

    with (
        suppress(av.FFmpegError, OSError, IndexError),
        av.open(io.BytesIO(data), "r", container_options=OPTIONS, metadata_errors="ignore") as media,
    ):
        for packet in media.demux(audio=0):
            with suppress(av.FFmpegError):
                yield from packet.decode()


def _within_limit(frames: Iterable[Any]) -> Iterator[Any]:
    seconds = 0.0
    for frame in frames:
        seconds += frame.samples / frame.sample_rate
        if seconds > MAX_SECONDS:
            raise bentobelt.InvalidRequest(f"the sound is longer than the limit of {MAX_SECONDS} s", "file")
        yield frame


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    """From frames of one rate and layout, to arrays of [samples, channels]."""
    import av

    resampler = av.AudioResampler("s16", rate=rate)
    try:
        for frame in itertools.chain(frames, [None]):
            for each in resampler.resample(frame):
                yield each.to_ndarray().reshape(each.samples, -1)
    except av.FFmpegError as error:
        raise bentobelt.InvalidRequest(f"the sound cannot be resampled: {error.strerror}", "file") from None


def _blocks(arrays: Iterable[Any], samples: int) -> Iterator[Any]:
    import numpy as np

    held: list[Any] = []
    count = 0
    for array in arrays:
        held.append(array)
        count += len(array)
        if count >= samples:
            yield np.concatenate(held)
            held, count = [], 0
    if held:
        yield np.concatenate(held)


def _mono(block: Any) -> Any:
    """The mean of the channels. One that is in opposite phase to the others is turned over, or they would cancel."""
    import numpy as np

    total, *others = block.T.astype(np.float32, order="C") / 2**15
    for channel in others:
        is_inverted = (total * channel).sum() < OPPOSED * np.sqrt(np.square(total).sum() * np.square(channel).sum())
        total = total - channel if is_inverted else total + channel
    return total / block.shape[1]
