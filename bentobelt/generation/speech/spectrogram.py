"""Whisper's log-mel spectrogram."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from bentobelt.generation.speech.windows import RATE, Samples

FFT_SIZE = 400
HOP = 160
FLOOR = 1e-10
RANGE = 8  # in powers of ten, below the loudest


def spectrogram(samples: Samples, frames: int, bins: int) -> NDArray[np.float32]:
    """[frames, bins], as of the samples and then silence."""
    heard = min(frames, len(samples) // HOP + FFT_SIZE // HOP + 1)
    length = min(frames * HOP, heard * HOP + FFT_SIZE)
    padded = np.pad(np.pad(samples, (0, length - len(samples))), FFT_SIZE // 2, "reflect")
    windowed = sliding_window_view(padded, FFT_SIZE)[::HOP][:heard] * np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)
    powers = np.square(np.abs(np.fft.rfft(windowed))).T
    logs = np.full((frames, bins), np.log10(FLOOR), np.float32)
    # Band by band, since a matrix product would wake the threads of NumPy's BLAS.
    bands = [(powers[first : first + len(weights)] * weights).sum(0) for first, weights in _filters(bins)]
    logs[:heard] = np.log10(np.maximum(np.stack(bands, 1), FLOOR))
    scaled: NDArray[np.float32] = np.maximum(logs, logs.max() - RANGE) / 4 + 1
    return scaled


@functools.cache
def _filters(bins: int) -> list[tuple[int, NDArray[np.float32]]]:
    """Each band's first frequency, and its weights as a column."""
    bank = mel_filter_bank(FFT_SIZE // 2 + 1, bins, 0, RATE / 2, RATE, "slaney", "slaney").astype(np.float32)
    return [(int((band > 0).argmax()), np.trim_zeros(band)[:, None]) for band in bank.T]
