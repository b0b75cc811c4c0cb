"""The times of words, from where Whisper's alignment heads attend."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SMOOTHING = 7  # positions, over which a median is taken
UNSPACED_LANGUAGES = ("zh", "yue", "ja", "th", "lo", "my")
BROKEN_CHARACTER = "\ufffd"


def token_starts(scores: NDArray[np.float32]) -> NDArray[np.intp]:
    """From [heads, tokens, positions] before the softmax, the position at which each token starts."""
    weights = np.exp(scores - scores.max(2, keepdims=True))
    weights /= weights.sum(2, keepdims=True)
    weights = (weights - weights.mean(1, keepdims=True)) / (weights.std(1, keepdims=True) + np.finfo(np.float32).tiny)
    padded = np.pad(weights, ((0, 0), (0, 0), (SMOOTHING // 2,) * 2), "reflect")
    # A head at a time, since sorting takes a copy of every window.
    medians = (np.sort(sliding_window_view(head, SMOOTHING, 1))[..., SMOOTHING // 2] for head in padded)
    return _warp(-np.asarray(sum(medians), np.float64))


def _warp(costs: NDArray[np.float64]) -> NDArray[np.intp]:
    """Dynamic time warping: the first column of each row on the cheapest path from corner to corner."""
    rows, columns = costs.shape
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs):
        along = own.cumsum()
        from_above = np.minimum(totals[row, :-1], totals[row, 1:])
        totals[row + 1, 1:] = along + np.minimum.accumulate(from_above - (along - own))
    starts = np.zeros(rows, np.intp)
    row, column = rows, columns
    while row:
        starts[row - 1] = column - 1
        _, row, column = min(
            (totals[r, c], r, c) for r, c in ((row - 1, column - 1), (row - 1, column), (row, column - 1))
        )
    return starts


def split_words(
    tokens: Sequence[int], decode: Callable[[Sequence[int]], str], language: str
) -> list[tuple[str, int, int]]:
    """Each word without its punctuation's time: its text, its first token, and the one after its last letter's."""
    words: list[tuple[str, int, int]] = []
    first = 0
    for stop in range(1, len(tokens) + 1):
        text = decode(tokens[first:stop])
        if text.endswith(BROKEN_CHARACTER) and stop < len(tokens):
            continue
        has_letters = any(map(str.isalnum, text))
        if not words or text.startswith(" ") or (has_letters and language in UNSPACED_LANGUAGES):
            words.append((text, first, stop))
        else:
            before, start, end = words[-1]
            words[-1] = (before + text, start, stop if has_letters else end)
        first = stop
    return [(text.strip(), start, end) for text, start, end in words if text.strip()]
