"""A sound file as samples, through FFmpeg's libraries."""

from pathlib import Path
from typing import Any

import bentobelt

MAX_SECONDS = 1800
MIN_SECONDS = 0.1
# FFmpeg's readers, by the ending that claims them. Any other could be a playlist, which opens what it names.
READERS = {
    "aac": "aac",
    "flac": "flac",
    "m4a": "mov",
    "mp3": "mp3",
    "mp4": "mov",
    "oga": "ogg",
    "ogg": "ogg",
    "opus": "ogg",
    "wav": "wav",
    "webm": "matroska",
}


def read_sound(file: Path, rate: int) -> Any:
    """Mono float32, at this rate."""
    import av
    import numpy as np

    ending = file.suffix.lower().removeprefix(".")
    endings = [ending] if ending in READERS else list(READERS)
    limits = {"format_whitelist": ",".join(READERS[each] for each in endings), "protocol_whitelist": "none"}
    resampler = av.AudioResampler("s16", "mono", rate)
    pieces = [np.zeros(0, np.int16)]
    seconds = 0.0
    try:
        with file.open("rb") as data, av.open(data, "r", container_options=limits, metadata_errors="ignore") as media:
            for frame in media.decode(audio=0):
                seconds += frame.samples / frame.sample_rate
                if seconds > MAX_SECONDS:
                    raise bentobelt.InvalidRequest(f"the sound is longer than the limit of {MAX_SECONDS} s", "file")
                pieces += [each.to_ndarray()[0] for each in resampler.resample(frame)]
            pieces += [each.to_ndarray()[0] for each in resampler.resample(None)]
    except bentobelt.InvalidRequest:
        raise
    except (av.FFmpegError, IndexError, ValueError, OSError):
        raise bentobelt.InvalidRequest(
            f"the file is damaged, or holds no {' or '.join(endings)} sound", "file"
        ) from None
    if seconds < MIN_SECONDS:
        raise bentobelt.InvalidRequest(f"the sound is shorter than {MIN_SECONDS} s", "file")
    return np.concatenate(pieces).astype(np.float32) / 2**15
