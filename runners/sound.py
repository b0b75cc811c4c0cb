"""A sound file as the samples that a player would play, through FFmpeg's libraries."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import bentobelt

RATE = 16_000
MAX_SECONDS = 4 * 3600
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
LONGEST_START = 4096
SEARCHED_BYTES = 2**20  # at a time
MIXED_SECONDS = 10  # at a time, for which a channel's phase is judged
OPPOSED = -0.3  # the correlation under which a channel is taken to be inverted


def read_sound(file: Path) -> Iterator[Any]:
    """Blocks of mono float32, as they are decoded. Its content tells its format, and not its name."""
    frames = _within_limit(frame for start, stop in _joined_files(file) for frame in _frames(file, start, stop))
    count = 0
    for _, alike in itertools.groupby(frames, lambda each: (each.sample_rate, each.format.name, each.layout.name)):
        for block in _blocks(_resampled(alike), MIXED_SECONDS * RATE):
            count += len(block)
            yield _mono(block)
    if not count:
        raise bentobelt.InvalidRequest("the file is damaged, or holds no sound in a known format", "file")
    if count < MIN_SECONDS * RATE:
        raise bentobelt.InvalidRequest(f"the sound is shorter than {MIN_SECONDS} s", "file")


def _joined_files(file: Path) -> list[tuple[int, int]]:
    """Where each starts and stops."""
    size = file.stat().st_size
    places = {0}
    with file.open("rb") as data:
        head = data.read(LONGEST_START)
        start = next((each for each in STARTS if each.match(head)), None)
        for offset in range(0, size if start else 0, SEARCHED_BYTES):
            before = min(offset, LONGEST_START)
            data.seek(offset - before)
            found = start.finditer(data.read(before + SEARCHED_BYTES + LONGEST_START)) if start else ()
            places |= {offset - before + each.start() for each in found if 0 <= each.start() - before < SEARCHED_BYTES}
            if len(places) > MAX_JOINED_FILES:
                message = f"the file is joined from more than the limit of {MAX_JOINED_FILES}"
                raise bentobelt.InvalidRequest(message, "file")
    return list(itertools.pairwise([*sorted(places), size]))


class _Part(io.RawIOBase):
    """Some of a file's bytes, as a file with no name."""

    def __init__(self, file: Path, start: int, stop: int) -> None:
        self._file = file.open("rb", buffering=0)
        self._file.seek(start)
        self._start, self._stop = start, stop

    def read(self, size: int = -1) -> bytes:
        return self._file.read(max(0, min(size, self._stop - self._file.tell())))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self._start, io.SEEK_CUR: self._file.tell(), io.SEEK_END: self._stop}[whence]
        return self._file.seek(max(self._start, origin + offset)) - self._start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()


def _frames(file: Path, start: int, stop: int) -> Iterator[Any]:
    """As a player does, it skips a packet that cannot be decoded, and ends where the file can be read no further."""
    import av

    with (
        suppress(av.FFmpegError, OSError, IndexError),
        _Part(file, start, stop) as data,
        av.open(data, "r", container_options=OPTIONS, metadata_errors="ignore") as media,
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


def _resampled(frames: Iterable[Any]) -> Iterator[Any]:
    """From frames of one rate and layout, to arrays of [samples, channels]."""
    import av

    resampler = av.AudioResampler("s16", rate=RATE)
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
