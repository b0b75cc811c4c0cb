"""Drawing a token from a row of logits, and ranking a row's best. Cut-offs are found by bisection, with no sort."""

from typing import Any

import numba
import numpy as np

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, kernel
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints, peak, rank, unrank, view
from bentobelt.kernels.interface import DRAW, NO_TOKEN

GROUP = 32  # tokens that share one word of a mask, and one maximum
GROUP_BYTES = GROUP * FLOAT_BYTES
SUM_PIECE = 2048
SCRATCH_ROWS = 5  # each as long as the vocabulary; see `_draw`
DRAW_BYTES = DRAW.itemsize
draw_at = view(numba.from_dtype(DRAW))


@kernel
def _cut_off(logits: Any, weights: Any, count: int, target: float) -> Any:
    """The highest logit such that the weights of those at or above it reach `target`."""
    low = np.int64(rank(f32(-np.inf)))
    high = np.int64(rank(peak(logits, count)))
    while low < high:
        middle = (low + high + 1) >> 1
        bound = unrank(middle)
        total = f32(0)
        for i in range(count):
            weight = weights[i]  # loaded whether it is needed or not, so that the loop vectorizes
            total += weight if logits[i] >= bound else f32(0)
        if total >= target:
            low = middle
        else:
            high = middle - 1
    return unrank(low)


@kernel
def _kth_largest(logits: Any, ones: Any, count: int, k: int) -> Any:
    for i in range(count):
        ones[i] = 1
    return _cut_off(logits, ones, count, f32(k))


@kernel
def _collect(row: Any, peaks: Any, vocabulary: int, bound: float, tokens: Any, logits: Any) -> int:
    """List the tokens at or above `bound`, in order, and return how many they are.

    Every token is written, and only the count moves on or not. That leaves no branch to mispredict.
    """
    count = 0
    for group in range((vocabulary + GROUP - 1) // GROUP):
        if peaks[group] >= bound:
            for token in range(group * GROUP, min(vocabulary, (group + 1) * GROUP)):
                tokens[count] = token
                logits[count] = row[token]
                count += 1 if row[token] >= bound else 0
    return count


@kernel
def _keep(tokens: Any, logits: Any, count: int, bound: float) -> int:
    """Drop the candidates under `bound`, with no branch, as `_collect` does. Returns how many are left."""
    kept = 0
    for i in range(count):
        logit = logits[i]
        tokens[kept] = tokens[i]
        logits[kept] = logit
        kept += 1 if logit >= bound else 0
    return kept


@kernel
def _weigh(logits: Any, weights: Any, count: int, top: float, inverse_temperature: float) -> Any:
    total = f32(0)
    for i in range(count):
        weights[i] = exp((logits[i] - top) * inverse_temperature)
        total += weights[i]
    return total


@kernel
def _invert_cdf(weights: Any, count: int, target: float) -> int:
    """Where the running sum passes `target`, or the last with any weight if rounding keeps it from that."""
    left = target
    chosen = 0
    for i in range(count):
        if weights[i] > 0:
            chosen = i
            left -= weights[i]
            if left < 0:
                break
    return chosen


@kernel
def _apply_mask(source: int, mask: int, target: int, vocabulary: int) -> None:
    for group in range((vocabulary + GROUP - 1) // GROUP):
        word = ints(mask)[group]
        row = floats(source + group * GROUP_BYTES)
        out = floats(target + group * GROUP_BYTES)
        for i in range(min(GROUP, vocabulary - group * GROUP)):
            logit = row[i]  # loaded whether it is needed or not, so that the loop vectorizes
            out[i] = logit if word & np.int32(1 << i) else f32(-np.inf)


@kernel
def _has_nan_or_infinity(row: Any, count: int) -> bool:
    """Minus infinity does not count. There is no early exit, so that the loop vectorizes."""
    found = False
    for i in range(count):
        found |= not row[i] < f32(np.inf)
    return found


@kernel
def _draw(address: int, vocabulary: int, draw: Any, mask: int, scratch: int) -> Any:
    row_bytes = vocabulary * FLOAT_BYTES
    tokens = ints(scratch)  # the candidates, with their logits and weights
    logits = floats(scratch + row_bytes)
    weights = floats(scratch + 2 * row_bytes)
    peaks = floats(scratch + 3 * row_bytes)  # each group's largest logit
    masked = scratch + 4 * row_bytes

    if _has_nan_or_infinity(floats(address), vocabulary):
        return NO_TOKEN
    if mask:
        _apply_mask(address, mask, masked, vocabulary)
        address = masked
    row = floats(address)
    groups = (vocabulary + GROUP - 1) // GROUP
    for group in range(groups):
        peaks[group] = peak(floats(address + group * GROUP_BYTES), min(GROUP, vocabulary - group * GROUP))
    top = peak(peaks, groups)
    if top == -np.inf:
        return NO_TOKEN
    if draw.temperature == 0:
        _collect(row, peaks, vocabulary, top, tokens, logits)
        return np.int64(tokens[0])

    # Collect, in token order, a few candidates that are sure to include all that will be kept.
    top_k = draw.top_k if draw.top_k < vocabulary else 0
    inverse_temperature = f32(1) / draw.temperature
    total = f32(0)
    bound = f32(-np.inf)
    if top_k:
        bound = _kth_largest(peaks, weights, groups, top_k)
    elif draw.top_p < 1:  # tokens under this bound weigh too little, all together, to be in the nucleus
        total = _weigh(row, weights, vocabulary, top, inverse_temperature)
        bound = min(top, f32(top + draw.temperature * np.log((1 - draw.top_p) * total / vocabulary)))
    count = _collect(row, peaks, vocabulary, bound, tokens, logits)

    if top_k:
        count = _keep(tokens, logits, count, _kth_largest(logits, weights, count, top_k))
    if draw.top_p < 1:
        total = max(total, _weigh(logits, weights, count, top, inverse_temperature))
        count = _keep(tokens, logits, count, _cut_off(logits, weights, count, total * draw.top_p))
    if draw.min_p > 0:
        count = _keep(tokens, logits, count, f32(top + draw.temperature * np.log(draw.min_p)))
    total = _weigh(logits, weights, count, top, inverse_temperature)
    return np.int64(tokens[_invert_cdf(weights, count, np.float64(total) * draw.uniform)])


@kernel
def sample(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a row."""
    for row in range(first, last):
        draw = draw_at(op.draws + row * DRAW_BYTES)
        mask = op.masks + draw.mask * op.mask_stride if draw.mask >= 0 else 0
        ints(op.out)[row] = _draw(op.x + row * op.x_stride, op.width, draw, mask, scratch)


@kernel
def _rank_row(row: int, vocabulary: int, count: int, out: Any) -> None:
    """`out` gets a row as `Sampler.likeliest` gives it. Pieces are summed in float32, and those in float64."""
    logits = floats(row)
    found = 0
    for first in range(0, vocabulary, GROUP):
        size = min(GROUP, vocabulary - first)
        if found == count and peak(floats(row + first * FLOAT_BYTES), size) <= out[count]:
            continue
        for token in range(first, first + size):
            place = found
            found = min(found + 1, count)
            while place and not logits[token] <= out[place]:  # so that a NaN comes first
                if place < count:
                    out[1 + place] = out[place]
                    out[1 + count + place] = out[count + place]
                place -= 1
            if place < count:
                out[1 + place] = logits[token]
                out[1 + count + place] = token
    total = 0.0
    top = out[1]
    for first in range(0, vocabulary, SUM_PIECE):
        piece = floats(row + first * FLOAT_BYTES)
        part = f32(0)
        for i in range(min(SUM_PIECE, vocabulary - first)):
            part += exp(piece[i] - top)
        total += float(part)
    out[0] = np.log(total)


@kernel
def likeliest(op: Any, first: int, last: int) -> None:
    """A task is a row."""
    for row in range(first, last):
        _rank_row(op.x + row * op.x_stride, op.width, op.top_k, floats(op.out + row * op.out_stride))
