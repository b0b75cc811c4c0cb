"""Choosing each row's experts, and adding up their results. A task is a row."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu import activations
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, kernel
from bentobelt.kernels.cpu.records import SOFTMAX
from bentobelt.kernels.cpu.scalars import MIN_INT32, exp, f32, floats, ints, peak, rank, unrank

TAKEN = MIN_INT32  # a rank that is below that of any score


@kernel
def route(op: Any, first: int, last: int, scratch: int) -> None:
    """The best expert comes first, and of equals the first. With no `activation`, a row gets every expert in order.

    A logit that is NaN still leaves the row experts that exist, and makes their weights NaN.
    """
    scores = floats(scratch)
    ranks = scratch + op.experts * FLOAT_BYTES
    for row in range(first, last):
        chosen = floats(op.out + row * op.out_stride)
        weights = floats(op.out + row * op.out_stride + op.top_k * FLOAT_BYTES)
        if not op.activation:
            for slot in range(op.top_k):
                chosen[slot] = slot
                weights[slot] = 1
            continue
        zero_or_nan = _score(op, floats(op.x + row * op.x_stride), scores)
        for i in range(op.experts):
            ints(ranks)[i] = max(rank(scores[i] + floats(op.bias)[i] if op.bias else scores[i]), TAKEN + 1)
        if op.top_groups < op.groups:
            _keep_top_groups(op, ranks, ranks + op.experts * FLOAT_BYTES)
        total = op.eps
        for slot in range(op.top_k):
            expert = _take_best(ints(ranks), op.experts)
            chosen[slot] = expert
            weights[slot] = scores[expert]
            total += scores[expert]
        factor = (op.scale / total if op.normalizes else op.scale) + zero_or_nan
        for slot in range(op.top_k):
            weights[slot] *= factor * floats(op.weights)[np.int64(chosen[slot])] if op.weights else factor


@kernel
def _score(op: Any, logits: Any, scores: Any) -> Any:
    total = f32(0)
    if op.activation == SOFTMAX:
        top = peak(logits, op.experts)
        for i in range(op.experts):
            scores[i] = exp(logits[i] - top)
            total += scores[i]
        for i in range(op.experts):
            scores[i] /= total
    else:
        for i in range(op.experts):
            scores[i] = logits[i]
            total += logits[i]
        activations.apply(op.activation, scores, op.experts)
    return f32(0) * total


@kernel
def _take_best(ranks: Any, count: int) -> int:
    top = np.int32(TAKEN)
    for i in range(count):
        top = max(top, ranks[i])
    best = 0
    while ranks[best] != top:
        best += 1
    ranks[best] = TAKEN
    return best


@kernel
def _keep_top_groups(op: Any, ranks: int, spare: int) -> None:
    """A group's score is the sum of its best two."""
    size = op.experts // op.groups
    of_groups = ints(spare)
    for group in range(op.groups):
        own = ints(ranks + group * size * FLOAT_BYTES)
        best = second = np.int32(TAKEN)
        for i in range(size):
            second = max(second, min(best, own[i]))
            best = max(best, own[i])
        of_groups[group] = max(rank(unrank(best) + unrank(second)), TAKEN + 1)
    for _ in range(op.top_groups):
        _take_best(of_groups, op.groups)
    for i in range(op.experts):
        if of_groups[i // size] != TAKEN:
            ints(ranks)[i] = TAKEN


@kernel
def weighted_sum(op: Any, first: int, last: int) -> None:
    """x has the results, and y the routing. They are added in the router's order."""
    for row in range(first, last):
        weights = floats(op.y + row * op.y_stride + op.top_k * FLOAT_BYTES)
        out = floats(op.out + row * op.out_stride)
        for i in range(op.width):
            out[i] = 0
        for slot in range(op.top_k):
            result = floats(op.x + row * op.x_stride + slot * op.width * FLOAT_BYTES)
            weight = weights[slot]
            for i in range(op.width):
                out[i] += weight * result[i]
