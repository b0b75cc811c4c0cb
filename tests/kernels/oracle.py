"""Attention as it is defined: one sequence, one query at a time, in float64. It shares no code with bentobelt."""

import math

import numpy as np


def attention(queries, keys, values, scale, window=0, chunk_size=0, softcap=0.0, sinks=None):
    """Keys and values are [positions, kv_heads, dim]. Queries are [rows, heads, dim], for the last positions."""
    rows, heads, _ = queries.shape
    positions, kv_heads, value_dim = values.shape
    out = np.zeros((rows, heads, value_dim))
    for row in range(rows):
        own = positions - rows + row
        visible = _visible(own, window, chunk_size)
        for head in range(heads):
            kv_head = head * kv_heads // heads
            scores = scale * (keys[visible, kv_head] @ queries[row, head])
            weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
            sink = 0.0 if sinks is None else math.exp(sinks[head])
            out[row, head] = weights @ values[visible, kv_head] / (weights.sum() + sink)
    return out


def _visible(own, window, chunk_size):
    others = np.arange(own + 1)
    if window:
        others = others[own - others < window]
    if chunk_size:
        others = others[others // chunk_size == own // chunk_size]
    return others


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def rotate(x, frequencies):
    """[positions, heads, dim]. Dims i and i + len(frequencies) are a complex number that turns with the position."""
    half = len(frequencies)
    out = x.copy()
    for position in range(len(x)):
        turned = (x[position, :, :half] + 1j * x[position, :, half : 2 * half]) * np.exp(1j * position * frequencies)
        out[position, :, :half] = turned.real
        out[position, :, half : 2 * half] = turned.imag
    return out
