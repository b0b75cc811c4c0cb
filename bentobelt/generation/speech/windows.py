"""Finding the speech in a recording with Silero VAD, and cutting it at pauses into windows that a model can read."""

import functools
import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Samples = NDArray[np.float32]
Stretch = tuple[int, int]  # its first frame, and the one after its last

RATE = 16_000
FRAME = 512  # samples that get one probability of speech
CONTEXT = 64  # samples before a frame, which the detector sees too
DETECTOR = "data/silero_vad_16k_sequence.onnx"
SPEECH_STARTS = (
    0.35  # probabilities. They are below the detector's usual ones, since a lost word costs more than a test
)
SPEECH_ENDS = 0.2
SILENCE = 1e-7  # a power, below which sound counts as no quieter
# These are in frames, of 32 ms.
MIN_SPEECH = 3
MIN_PAUSE = 10
LONG_PAUSE = 94  # it ends a window. A model that reads such a pause may put words into it
MARGIN = 25  # that are kept of it at each end, for the quiet edges of speech


@dataclass(frozen=True)
class Window:
    """Times are in seconds from the recording's start."""

    start: float
    samples: Samples
    speech: tuple[tuple[float, float], ...]  # when each stretch of it starts and ends

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / RATE

    def after(self, time: float) -> "Window | None":
        """Its rest, if that has speech."""
        speech = tuple((max(start, time), end) for start, end in self.speech if end - time > MIN_PAUSE * FRAME / RATE)
        return Window(time, self.samples[round((time - self.start) * RATE) :], speech) if speech else None

    def within_speech(self, start: float, end: float, is_word: bool = False) -> tuple[float, float]:
        """Without the pauses that it starts or ends in. A word has one stretch, and is often given the pause before."""
        overlaps = {each: min(end, each[1]) - max(start, each[0]) for each in self.speech}
        enough = 0 if is_word else min(MIN_PAUSE * FRAME / RATE, max(overlaps.values()) / 2)
        if touched := [each for each, overlap in overlaps.items() if overlap > max(0, enough)]:
            start, end = max(start, touched[-1 if is_word else 0][0]), min(end, touched[-1][1])
        return round(min(start, self.end), 2), round(min(end, self.end), 2)


class SpeechWindows:
    """Of mono float32 at 16 kHz, which comes in blocks of any size. It holds no more than a window and a block."""

    def __init__(self, blocks: Iterable[Samples], window_seconds: float = 30) -> None:
        self.seconds = 0.0  # that have been read
        self._blocks = blocks
        self._longest = int(window_seconds * RATE) // FRAME

    def __iter__(self) -> Iterator[Window]:
        detector = _Detector()
        samples = np.zeros(0, np.float32)
        is_speech = np.zeros(0, bool)
        first = 0  # the frame with which those start
        for block in itertools.chain(self._blocks, [None]):
            if block is not None:
                samples = np.concatenate([samples, block])
                self.seconds += len(block) / RATE
            unheard = samples[len(is_speech) * FRAME :]
            unheard = np.pad(unheard, (0, -len(unheard) % FRAME if block is None else 0))
            is_speech = np.concatenate([is_speech, detector.is_speech(unheard[: len(unheard) // FRAME * FRAME])])
            while cut := _next_cut(samples, is_speech, self._longest, is_whole=block is None):
                stop, speech = cut
                if speech:
                    times = tuple(
                        ((first + begin) * FRAME / RATE, (first + end) * FRAME / RATE) for begin, end in speech
                    )
                    yield Window(first * FRAME / RATE, samples[: stop * FRAME].copy(), times)
                samples, is_speech, first = samples[stop * FRAME :], is_speech[stop:], first + stop


def _next_cut(
    samples: Samples, is_speech: NDArray[np.bool_], longest: int, is_whole: bool
) -> tuple[int, list[Stretch]] | None:
    """Where the first window ends, and its speech; or where a silence does. None if that takes more frames to tell.

    Only long pauses are left out, since the detector misses parts of an unusual voice.
    """
    horizon = longest + LONG_PAUSE
    if not len(is_speech) or (len(is_speech) < horizon and not is_whole):
        return None
    is_speech = is_speech[:horizon]
    stretches = _stretches(is_speech)
    if not stretches:
        return min(len(is_speech), longest), []
    if stretches[0][0] >= LONG_PAUSE:
        return stretches[0][0] - MARGIN, []
    pauses = zip([end for _, end in stretches], [*(start for start, _ in stretches[1:]), len(is_speech)], strict=True)
    stop = next((end + MARGIN for end, start in pauses if start - end >= LONG_PAUSE), len(is_speech))
    if stop > longest:
        stop = _quietest(samples, is_speech, 2 * longest // 3, longest)
    return stop, [(start, min(end, stop)) for start, end in stretches if start < stop]


def _stretches(is_speech: NDArray[np.bool_]) -> list[Stretch]:
    stretches: list[Stretch] = []
    for start, end in np.flatnonzero(np.diff(is_speech, prepend=False, append=False)).reshape(-1, 2).tolist():
        if stretches and start - stretches[-1][1] < MIN_PAUSE:
            start, _ = stretches.pop()
        if end - start >= MIN_SPEECH:
            stretches.append((start, end))
    return stretches


def _quietest(samples: Samples, is_speech: NDArray[np.bool_], first: int, stop: int) -> int:
    """The middle of the best pause between these frames, by its loudness and by the detector. The latest wins a tie."""
    powers = np.square(samples[first * FRAME : stop * FRAME]).reshape(-1, FRAME).mean(1)
    power, speech = (sliding_window_view(each, MIN_PAUSE).mean(1) for each in (powers, is_speech[first:stop]))
    return stop - MIN_PAUSE // 2 - int(np.argmin((np.log10(power + SILENCE) + speech)[::-1]))


class _Detector:
    """For one recording, from its start."""

    def __init__(self) -> None:
        self._context = np.zeros(CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)
        self._is_speech = False

    def is_speech(self, samples: Samples) -> NDArray[np.bool_]:
        """For each frame of the next samples."""
        if not len(samples):
            return np.zeros(0, bool)
        joined = np.concatenate([self._context, samples])
        self._context = joined[-CONTEXT:]
        frames = sliding_window_view(joined, CONTEXT + FRAME)[::FRAME].copy()
        inputs = {"input": frames, "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = detector_session().run(["speech_probs", "hn", "cn"], inputs)
        found = []
        for probability in probabilities.ravel().tolist():
            self._is_speech = probability >= (SPEECH_ENDS if self._is_speech else SPEECH_STARTS)
            found.append(self._is_speech)
        return np.array(found)


@functools.cache
def detector_session() -> Any:
    """The package silero_vad is not imported, since that would set torch to one thread."""
    import onnxruntime

    package = importlib.util.find_spec("silero_vad")
    assert package
    assert package.origin
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(package.origin).parent / DETECTOR, options, ["CPUExecutionProvider"])
