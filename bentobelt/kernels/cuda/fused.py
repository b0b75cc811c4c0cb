"""The operations between the matrix products. Each reads its row once, and computes in float32."""

import math

import triton
import triton.language as tl

ROOT_OF_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def rms_norm(
    x: tl.tensor, norm_weight: tl.tensor, out: tl.tensor, eps: float, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """[rows, DIM] to the same. A program takes a row."""
    columns = tl.arange(0, WIDTH)
    places = tl.program_id(0).to(tl.int64) * DIM + columns
    real = columns < DIM
    row = tl.load(x + places, real, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(row * row, 0) / DIM + eps)
    tl.store(out + places, row * inverse_rms * tl.load(norm_weight + columns, real), real)


@triton.jit
def gated(both: tl.tensor, out: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, GELU: tl.constexpr) -> None:
    """[rows, gate and up] to [rows, DIM]. A program takes WIDTH columns of a row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = columns < DIM
    gate = tl.load(both + 2 * row * DIM + columns, real, other=0.0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * DIM + columns, real, other=0.0).to(tl.float32)
    opening = gate
    if GELU:  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        opening = 2 * ROOT_OF_2_OVER_PI * (gate + GELU_CUBIC * gate * gate * gate)
    tl.store(out + row * DIM + columns, gate * tl.sigmoid(opening) * up, real)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATES: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """A program takes one query head of a row, or one key head and its value. The key and value go to the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, WIDTH)
    real = dims < DIM
    partners = (dims + DIM // 2) % DIM  # each dim is rotated with the one half a head away
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + dims, real, other=0.0).to(tl.float32)
    partner = tl.load(source + partners, real, other=0.0).to(tl.float32)
    if NORMS:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
        is_query = head < HEADS
        weight = tl.where(is_query, tl.load(query_norm_weight + dims, real), tl.load(key_norm_weight + dims, real))
        x *= inverse_rms * weight
        partner_weight = tl.where(is_query, tl.load(query_norm_weight + partners), tl.load(key_norm_weight + partners))
        partner *= inverse_rms * partner_weight
    if ROTATES:
        turn = rotary + tl.load(positions + row) * DIM + dims % (DIM // 2)
        cos = tl.load(turn)
        sin = tl.load(turn + DIM // 2)
        x = x * cos + tl.where(dims < DIM // 2, -partner, partner) * sin
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * DIM + dims, x, real)
    else:
        places = (tl.load(slots + row) * KV_HEADS + head - HEADS) * DIM + dims
        tl.store(keys + places, x, real)
        tl.store(values + places, tl.load(source + KV_HEADS * DIM + dims, real), real)
