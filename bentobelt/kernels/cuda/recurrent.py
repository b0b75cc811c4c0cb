"""The layers that carry a state, as `graph.nodes` defines them. `spans` and `saves` are those of a `PackedStep`."""

import triton
import triton.language as tl

from bentobelt.kernels import batch

SPAN_FIELDS = tl.constexpr(batch.SPAN_FIELDS)
SOFTPLUS_LIMIT = tl.constexpr(20.0)  # from here on it is its input
SOFTPLUS_SERIES = tl.constexpr(0.01)  # below this, 1 + exp(x) would lose the digits of exp(x)


@triton.jit(do_not_specialize=["spans", "saves"])
def conv(
    x: tl.tensor,
    conv_weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    X_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BIAS: tl.constexpr,
    SILU: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes WIDTH columns of a span, TILE_ROWS at a time."""
    span = spans + tl.program_id(0) * SPAN_FIELDS
    first_row = tl.load(span)  # these three are the fields of `batch.SpanRows`
    rows = tl.load(span + 1)
    slot = tl.load(span + 2)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    given = x + first_row * X_STRIDE + column
    kept = states + slot * SLOT_STRIDE + (TAPS - 1) * DIM + column  # so that token -1 is the newest
    start = 0
    while start < rows:
        token = start + tl.arange(0, TILE_ROWS)[:, None]
        real = (token < rows) & (column < DIM)
        total = tl.zeros([TILE_ROWS, WIDTH], tl.float32)
        if BIAS:
            total += tl.load(bias + column, column < DIM)
        for tap in tl.static_range(TAPS):
            inputs = _conv_inputs(given, kept, token + 1 - TAPS + tap, real, slot, X_STRIDE, DIM)
            total += inputs * tl.load(conv_weight + column * TAPS + tap, column < DIM)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + (first_row + token) * DIM + column, total, real)
        save = tl.load(saves + first_row + token, token < rows, other=-1)
        for age in tl.static_range(TAPS - 1):
            inputs = _conv_inputs(given, kept, token + 2 - TAPS + age, real & (save >= 0), slot, X_STRIDE, DIM)
            tl.store(states + save * SLOT_STRIDE + age * DIM + column, inputs, real & (save >= 0))
        start += TILE_ROWS


@triton.jit
def _conv_inputs(
    given: tl.tensor,
    kept: tl.tensor,
    token: tl.tensor,
    real: tl.tensor,
    slot: tl.tensor,
    X_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    inputs = tl.load(given + token * X_STRIDE, real & (token >= 0), other=0.0).to(tl.float32)
    if slot >= 0:
        inputs += tl.load(kept + token * DIM, real & (token < 0), other=0.0)
    return inputs


@triton.jit(do_not_specialize=["spans", "saves"])
def scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    dt: tl.tensor,
    beta: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """A program takes TILE_COLUMNS of one head of a span, and keeps that much of the state in registers.

    A state is [HEADS, KEY_DIM, VALUE_DIM]. GROUP heads share each head of q and k.
    """
    span = spans + tl.program_id(0) * SPAN_FIELDS
    row = tl.load(span)
    stop = row + tl.load(span + 1)
    slot = tl.load(span + 2)
    head = tl.program_id(1)
    dims = tl.arange(0, KEY_WIDTH)
    columns = tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    real = (dims[:, None] < KEY_DIM) & (columns[None, :] < VALUE_DIM)
    places = states + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    state = tl.zeros([KEY_WIDTH, TILE_COLUMNS], tl.float32)
    if (slot >= 0) & (row < stop):
        state = tl.load(places + slot * SLOT_STRIDE, real, other=0.0)
    of_key = head // GROUP * KEY_DIM + dims
    of_value = head * VALUE_DIM + columns
    a = -tl.exp(tl.load(a_log + head))
    while row < stop:
        query = tl.load(q + row * QUERY_STRIDE + of_key, dims < KEY_DIM, other=0.0).to(tl.float32)[:, None]
        key = tl.load(k + row * KEY_STRIDE + of_key, dims < KEY_DIM, other=0.0).to(tl.float32)[:, None]
        value = tl.load(v + row * VALUE_STRIDE + of_value, columns < VALUE_DIM, other=0.0).to(tl.float32)
        step = _softplus(tl.load(dt + row * DT_STRIDE + head).to(tl.float32) + tl.load(dt_bias + head))
        state *= tl.exp(a * step)
        if DELTA:
            u = tl.sigmoid(tl.load(beta + row * BETA_STRIDE + head).to(tl.float32)) * (value - tl.sum(state * key, 0))
        else:
            u = step * value
        state += key * u[None, :]
        result = tl.sum(state * query, 0)
        if not DELTA:
            result += tl.load(skip + head) * value
        tl.store(out + row * HEADS * VALUE_DIM + of_value, result, columns < VALUE_DIM)
        save = tl.load(saves + row)
        if save >= 0:
            tl.store(places + save * SLOT_STRIDE, state, real)
        row += 1


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    grown = tl.exp(tl.minimum(x, SOFTPLUS_LIMIT))
    small = grown * (1 - grown * (0.5 - grown / 3))
    return tl.where(x < SOFTPLUS_LIMIT, tl.where(grown < SOFTPLUS_SERIES, small, tl.log(1 + grown)), x)
