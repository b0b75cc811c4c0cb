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
        visible = [other for other in range(positions) if _sees(own, other, window, chunk_size)]
        for head in range(heads):
            kv_head = head * kv_heads // heads
            total = 0.0 if sinks is None else math.exp(sinks[head])
            for other in visible:
                score = scale * float(queries[row, head] @ keys[other, kv_head])
                if softcap:
                    score = softcap * math.tanh(score / softcap)
                out[row, head] += math.exp(score) * values[other, kv_head]
                total += math.exp(score)
            out[row, head] /= total
    return out


def _sees(own, other, window, chunk_size):
    if other > own:
        return False
    if window and own - other >= window:
        return False
    return not chunk_size or own // chunk_size == other // chunk_size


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
