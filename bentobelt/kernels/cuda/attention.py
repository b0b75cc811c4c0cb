"""Paged attention for prompts and for decoding, in one kernel."""

import triton
import triton.language as tl


@triton.jit
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    scale: float,
    softcap: float,
    window: int,
    chunk: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
) -> None:
    """A program takes one run, one kv_head, and ROWS of the run's (token, head in the group) pairs.

    queries and out are [rows, heads, dim]; keys and values are [slots, kv_heads, dim]. The WIDTHs are the dims
    rounded up to powers of two. Positions are read STRIDE at a time, in order, under a running softmax.
    `window` and `chunk` are larger than any position when they do not apply.
    """
    run, kv_head, first = runs + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2) * ROWS
    row, count, position, table = tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    if first < count * GROUP:
        pair = first + tl.arange(0, ROWS)
        real = pair < count * GROUP
        token, head = tl.minimum(pair // GROUP, count - 1), kv_head * GROUP + pair % GROUP
        place = (row + token) * KV_HEADS * GROUP + head
        key_dims, value_dims = tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
        query = tl.load(queries + place[:, None] * KEY_DIM + key_dims[None, :], key_dims[None, :] < KEY_DIM, other=0.0)
        own = (position + token).to(tl.int32)
        lowest = tl.maximum(own - window + 1, own - own % chunk)
        end = tl.max(own, 0) + 1

        top = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        if SINKS:
            top = tl.load(sinks + head).to(tl.float32)
            total += 1.0
        mixed = tl.zeros([ROWS, VALUE_WIDTH], tl.float32)
        for start in range(tl.min(lowest, 0) // STRIDE * STRIDE, end, STRIDE):
            seen = start + tl.arange(0, STRIDE)
            exists = seen < end
            slot = (
                tl.load(tables + table + seen // BLOCK, exists, other=0) * BLOCK + seen % BLOCK
            ) * KV_HEADS + kv_head
            key_mask = exists[None, :] & (key_dims[:, None] < KEY_DIM)
            key = tl.load(keys + slot[None, :] * KEY_DIM + key_dims[:, None], key_mask, other=0.0)
            scores = tl.dot(query, key, input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            visible = (seen[None, :] <= own[:, None]) & (seen[None, :] >= lowest[:, None])
            scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            value_mask = exists[:, None] & (value_dims[None, :] < VALUE_DIM)
            value = tl.load(values + slot[:, None] * VALUE_DIM + value_dims[None, :], value_mask, other=0.0)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            total = total * fade + tl.sum(weights, 1)
            top = new_top
        wanted = real[:, None] & (value_dims[None, :] < VALUE_DIM)
        tl.store(out + place[:, None] * VALUE_DIM + value_dims[None, :], mixed / total[:, None], wanted)
