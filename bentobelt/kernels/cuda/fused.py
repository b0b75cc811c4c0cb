"""The operations between the matrix products. Each reads its row once, and computes in float32."""

import math

import triton
import triton.language as tl

from bentobelt.kernels.reference import cache

ROOT_OF_2_OVER_PI = tl.constexpr(math.sqrt(2 / math.pi))
ROOT_OF_HALF = tl.constexpr(math.sqrt(0.5))
GELU_CUBIC = tl.constexpr(0.044715)
INT8_MAX = tl.constexpr(cache.INT8_MAX)
SCALE_BYTES = tl.constexpr(cache.SCALE_BYTES)
MIN_SCALE = tl.constexpr(cache.MIN_SCALE)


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


@triton.jit(do_not_specialize=["positions", "slots"])
def rotate_and_store(
    new_queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotary: tl.tensor,
    query_norm_weight: tl.tensor,
    key_norm_weight: tl.tensor,
    eps: float,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    NORMS: tl.constexpr,
    LATENT: tl.constexpr,
    INT8: tl.constexpr,
    HADAMARD_STAGES: tl.constexpr,
) -> None:
    """A program takes one query head of a row, or one key head and its value. The key and value go to the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, WIDTH)
    real = dims < DIM
    half: tl.constexpr = ROTARY_DIM // 2
    partners = tl.where(dims < half, dims + half, dims - half) % DIM  # the dim that each is rotated with
    if head < HEADS:
        source = new_queries + row * QUERY_STRIDE + head * DIM
    else:
        source = new_keys + row * KEY_STRIDE + (head - HEADS) * DIM
    x = tl.load(source + dims, real, other=0.0).to(tl.float32)
    partner = tl.load(source + partners, real, other=0.0).to(tl.float32)
    if NORMS:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 0) / DIM + eps)
        is_query = head < HEADS
        weight = tl.where(is_query, tl.load(query_norm_weight + dims, real), tl.load(key_norm_weight + dims, real))
        x *= inverse_rms * weight
        partner_weight = tl.where(is_query, tl.load(query_norm_weight + partners), tl.load(key_norm_weight + partners))
        partner *= inverse_rms * partner_weight
    if ROTARY_DIM:
        turn = rotary + tl.load(positions + row) * ROTARY_DIM + dims % half
        cos = tl.load(turn, dims < ROTARY_DIM, other=1.0)
        sin = tl.load(turn + half, dims < ROTARY_DIM, other=0.0)
        x = x * cos + tl.where(dims < half, -partner, partner) * sin
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * DIM + dims, x, real)
    else:
        slot = tl.load(slots + row)
        page = slot // BLOCK_SIZE * PAGE_STRIDE
        in_page = slot % BLOCK_SIZE * KV_HEADS + head - HEADS
        scale = page // SCALE_BYTES + in_page
        if HADAMARD_STAGES:
            x = _hadamard(x, WIDTH, HADAMARD_STAGES)
        _keep(x, keys + page + in_page * DIM + dims, key_scales + scale, real, INT8)
        if not LATENT:
            value = tl.load(new_values + row * VALUE_STRIDE + (head - HEADS) * DIM + dims, real, other=0.0)
            _keep(value.to(tl.float32), values + page + in_page * DIM + dims, value_scales + scale, real, INT8)


@triton.jit
def _hadamard(x: tl.tensor, WIDTH: tl.constexpr, STAGES: tl.constexpr) -> tl.tensor:
    """As `quantized.rotate`, in blocks of 2 ** STAGES. A stage lists neighbours' sums, and then their differences."""
    BLOCK: tl.constexpr = 1 << STAGES
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(x, [WIDTH // BLOCK, BLOCK // 2, 2]))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), [WIDTH]) * ROOT_OF_HALF
    return x


@triton.jit
def _keep(head: tl.tensor, places: tl.tensor, scale_place: tl.tensor, real: tl.tensor, INT8: tl.constexpr) -> None:
    if INT8:
        scale = tl.maximum(tl.max(tl.where(real, tl.abs(head), 0.0), 0) / INT8_MAX, MIN_SCALE)
        tl.store(scale_place, scale)
        head = tl.floor(head / scale + 0.5)
    tl.store(places, head, real)
