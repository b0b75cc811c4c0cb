"""Drawing a token from a row of logits, with no sort: cut-offs are found by bisection among few candidates."""

from typing import Any

import numba
import numpy as np

from bentobelt.kernels.cpu.isa import kernel
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, peak, rank, unrank, view
from bentobelt.kernels.interface import DRAW, NO_TOKEN

GROUP = 32  # tokens that share one word of a mask, and one maximum
DRAW_BYTES = DRAW.itemsize
draw_at = view(numba.from_dtype(DRAW))


@kernel
def _cut_off(logits: Any, weights: Any, count: int, target: float) -> Any:
    """The highest logit such that the weights of those at or above it reach `target`."""
    low, high = np.int64(rank(f32(-np.inf))), np.int64(rank(peak(logits, count)))
    while low < high:
        middle = (low + high + 1) >> 1
        bound, total = unrank(middle), f32(0)
        for i in range(count):
            weight = weights[i]
            total += weight if logits[i] >= bound else f32(0)
        low, high = (middle, high) if total >= target else (low, middle - 1)
    return unrank(low)


@kernel
def _kth_largest(logits: Any, ones: Any, count: int, k: int) -> Any:
    for i in range(count):
        ones[i] = 1
    return _cut_off(logits, ones, count, f32(k))


@kernel
def _keep(tokens: Any, logits: Any, count: int, bound: float) -> int:
    kept = 0
    for i in range(count):
        tokens[kept], logits[kept] = tokens[i], logits[i]
        kept += logits[i] >= bound
    return kept


@kernel
def _weigh(logits: Any, weights: Any, count: int, top: float, sharpness: float) -> Any:
    total = f32(0)
    for i in range(count):
        weights[i] = exp((logits[i] - top) * sharpness)
        total += weights[i]
    return total


@kernel
def _masked(source: int, mask: int, target: int, vocabulary: int) -> None:
    for group in range((vocabulary + GROUP - 1) // GROUP):
        word, row, out = ints(mask)[group], floats(source + group * GROUP * 4), floats(target + group * GROUP * 4)
        for i in range(min(GROUP, vocabulary - group * GROUP)):
            logit = row[i]
            out[i] = logit if word & np.int32(1 << i) else f32(-np.inf)


@kernel
def _draw(address: int, vocabulary: int, draw: Any, mask: int, scratch: int) -> Any:
    groups, size = (vocabulary + GROUP - 1) // GROUP, vocabulary * 4
    tokens, logits, weights = ints(scratch), floats(scratch + size), floats(scratch + 2 * size)
    row, peaks, bad = floats(address), floats(scratch + 3 * size), False
    for i in range(vocabulary):
        bad |= not row[i] < f32(np.inf)
    if mask:
        _masked(address, mask, scratch + 4 * size, vocabulary)
        address = scratch + 4 * size
        row = floats(address)
    for group in range(groups):
        peaks[group] = peak(floats(address + group * GROUP * 4), min(GROUP, vocabulary - group * GROUP))
    top = peak(peaks, groups)
    if bad or top == -np.inf:
        return NO_TOKEN

    # Collect, in token order, a few candidates that are sure to include all that will be kept.
    greedy, top_k = draw.temperature == 0, draw.top_k if draw.top_k < vocabulary else 0
    sharpness, total, bound = f32(1) / draw.temperature, f32(0), f32(-np.inf)
    if greedy:
        bound = top
    elif top_k:
        bound = _kth_largest(peaks, weights, groups, top_k)
    elif draw.top_p < 1:  # tokens under this bound weigh too little, all together, to be in the nucleus
        total = _weigh(row, weights, vocabulary, top, sharpness)
        bound = min(top, f32(top + draw.temperature * np.log((1 - draw.top_p) * total / vocabulary)))
    count = 0
    for group in range(groups):
        if peaks[group] >= bound:
            for token in range(group * GROUP, min(vocabulary, (group + 1) * GROUP)):
                tokens[count], logits[count] = token, row[token]
                count += row[token] >= bound
    if greedy:
        return np.int64(tokens[0])

    if top_k:
        count = _keep(tokens, logits, count, _kth_largest(logits, weights, count, top_k))
    if draw.top_p < 1:
        total = max(total, _weigh(logits, weights, count, top, sharpness))
        count = _keep(tokens, logits, count, _cut_off(logits, weights, count, total * draw.top_p))
    if draw.min_p > 0:
        count = _keep(tokens, logits, count, f32(top + draw.temperature * np.log(draw.min_p)))
    left, chosen = np.float64(_weigh(logits, weights, count, top, sharpness)) * draw.uniform, 0
    for i in range(count):
        if weights[i] > 0:
            left, chosen = left - weights[i], i
            if left < 0:
                break
    return np.int64(tokens[chosen])


@kernel
def sample(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a row. Scratch is five rows of logits."""
    for row in range(first, last):
        draw = draw_at(op.draws + row * DRAW_BYTES)
        mask = op.masks + draw.mask * op.mask_stride if draw.mask >= 0 else 0
        ints(op.out)[row] = _draw(op.x + row * op.x_stride, op.width, draw, mask, scratch)
