"""The steps between the matrix products. Each reads its row once, and computes in float32."""

import triton
import triton.language as tl


@triton.jit
def rms_norm(x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: float, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """[rows, DIM] to the same. A program takes a row."""
    columns = tl.arange(0, WIDTH)
    places, real = tl.program_id(0).to(tl.int64) * DIM + columns, columns < DIM
    row = tl.load(x + places, real, other=0.0).to(tl.float32)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row, 0) / DIM + eps) * tl.load(gain + columns, real), real)


@triton.jit
def swiglu(both: tl.tensor, out: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """[rows, gate and up] to [rows, DIM]. A program takes WIDTH columns of a row."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = columns < DIM
    gate = tl.load(both + 2 * row * DIM + columns, real, other=0.0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * DIM + columns, real, other=0.0).to(tl.float32)
    tl.store(out + row * DIM + columns, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATES: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """A program takes one query head of a row, or one key head and its value. The key and value go to the cache."""
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    real, partners = dims < DIM, (dims + DIM // 2) % DIM
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(source + dims, real, other=0.0).to(tl.float32)
    partner = tl.load(source + partners, real, other=0.0).to(tl.float32)
    if NORMS:
        scale = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
        x *= scale * tl.where(head < HEADS, tl.load(query_gain + dims, real), tl.load(key_gain + dims, real))
        partner *= scale * tl.where(head < HEADS, tl.load(query_gain + partners), tl.load(key_gain + partners))
    if ROTATES:
        turn = rotary + tl.load(positions + row) * DIM + dims % (DIM // 2)
        x = x * tl.load(turn) + tl.where(dims < DIM // 2, -partner, partner) * tl.load(turn + DIM // 2)
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * DIM + dims, x, real)
    else:
        places = (tl.load(slots + row) * KV_HEADS + head - HEADS) * DIM + dims
        tl.store(keys + places, x, real)
        tl.store(values + places, tl.load(source + KV_HEADS * DIM + dims, real), real)
