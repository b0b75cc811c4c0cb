"""One query's softmax, which may take its scores a tile at a time. Its state is a `records.SOFTMAX_STATE`."""

from typing import Any

import numpy as np

from bentobelt.kernels.cpu import lines
from bentobelt.kernels.cpu.isa import CACHE_LINE_FLOATS, FLOAT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.scalars import exp, f32, floats, tanh
from bentobelt.kernels.cpu.storing import padded


@kernel
def scores_stride(positions: int) -> Any:
    """An odd number of cache lines, where the tile's width allows, keeps a tile's rows in different cache sets."""
    return ((padded(positions) | CACHE_LINE_FLOATS) + 2 * WIDTH) * FLOAT_BYTES


@kernel
def add_position_bias(op: Any, head: int, address: int, low: int, high: int, own: int) -> None:
    """To scores[low:high], which are yet to be scaled, of the query whose own score has the index `own`."""
    bias = floats(op.position_bias + head * (2 * op.reach + 1) * FLOAT_BYTES)
    scores = floats(address + low * FLOAT_BYTES)
    inverse = f32(1) / op.scale
    for i in range(high - low):
        scores[i] += bias[min(max(low + i - own + op.reach, 0), 2 * op.reach)] * inverse


@kernel
def begin(state: Any) -> None:
    state.top = -np.inf
    state.total = 0


@kernel
def weigh(op: Any, state: Any, address: int, low: int, high: int, end: int) -> None:
    """Turn scores[low:high] into weights, and zero the rest of the lines up to `end`.

    The loops start and end on block edges, so their order depends on `low` and `high` alone.
    """
    scores = floats(address)
    start = low // WIDTH * WIDTH
    first = address + start * FLOAT_BYTES
    stop = address + padded(high) * FLOAT_BYTES
    if op.softcap:
        to_cap = op.scale / op.softcap
        for i in range(padded(high) - start):
            floats(first)[i] = tanh(floats(first)[i] * to_cap)
    scale = op.softcap if op.softcap else op.scale
    lines.hide_outside(first, low - start, WIDTH)
    lines.hide_outside(stop - lines.LINE_BYTES, 0, high + WIDTH - padded(high))
    top = max(state.top, lines.largest(first, stop))
    state.kept = exp((state.top - top) * scale)
    state.top = top
    state.total = state.total * state.kept + lines.exponentiate(first, stop, top, scale)
    for i in range(start):
        scores[i] = 0
    for i in range(padded(end) - padded(high)):
        floats(stop)[i] = 0


@kernel
def inverse_total(op: Any, state: Any, head: int) -> Any:
    """Of all its weights, with the head's sink."""
    total = state.total
    if op.sinks:
        total += exp(floats(op.sinks)[head] - state.top * (op.softcap if op.softcap else op.scale))
    return f32(1) / total
