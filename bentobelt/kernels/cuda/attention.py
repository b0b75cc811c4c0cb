"""Paged attention for prompts and for decoding, in one kernel."""

import triton
import triton.language as tl


@triton.jit
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    scale: float,
    softcap: float,
    window: int,
    segment: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    RUN_FIELDS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    """A program takes one run, one kv_head, and TILE_QUERIES of the run's (token, head in the group) pairs.

    queries and out are [rows, heads, dim]; keys and values are [slots, kv_heads, dim]. The WIDTHs are the dims
    rounded up to powers of two. Positions are read TILE_POSITIONS at a time, in order, under a running softmax.
    `window` and `segment` are larger than any position when they do not apply.
    """
    run = runs + tl.program_id(0) * RUN_FIELDS
    kv_head = tl.program_id(1)
    first_pair = tl.program_id(2) * TILE_QUERIES
    first_row = tl.load(run)  # these four are the fields of `batch.Run`
    rows = tl.load(run + 1)
    position = tl.load(run + 2)
    table_start = tl.load(run + 3)
    if first_pair < rows * GROUP:
        pair = first_pair + tl.arange(0, TILE_QUERIES)
        real = pair < rows * GROUP
        token = tl.minimum(pair // GROUP, rows - 1)
        head = kv_head * GROUP + pair % GROUP
        place = (first_row + token) * KV_HEADS * GROUP + head
        key_dims = tl.arange(0, KEY_WIDTH)
        value_dims = tl.arange(0, VALUE_WIDTH)
        query = tl.load(queries + place[:, None] * KEY_DIM + key_dims[None, :], key_dims[None, :] < KEY_DIM, other=0.0)
        own = (position + token).to(tl.int32)
        first_visible = tl.maximum(own - window + 1, own - own % segment)
        end = tl.max(own, 0) + 1

        top = tl.full([TILE_QUERIES], -1e30, tl.float32)  # finite, since a query may see nothing in the first tile
        total = tl.zeros([TILE_QUERIES], tl.float32)
        if SINKS:
            top = tl.load(sinks + head).to(tl.float32)
            total += 1.0
        mixed = tl.zeros([TILE_QUERIES, VALUE_WIDTH], tl.float32)
        for start in range(tl.min(first_visible, 0) // TILE_POSITIONS * TILE_POSITIONS, end, TILE_POSITIONS):
            seen = start + tl.arange(0, TILE_POSITIONS)
            exists = seen < end
            block = tl.load(tables + table_start + seen // BLOCK_SIZE, exists, other=0)
            cached = (block * BLOCK_SIZE + seen % BLOCK_SIZE) * KV_HEADS + kv_head

            key_mask = exists[None, :] & (key_dims[:, None] < KEY_DIM)
            key = tl.load(keys + cached[None, :] * KEY_DIM + key_dims[:, None], key_mask, other=0.0)
            if INT8:
                key = (key * tl.load(key_scales + cached, exists, other=0.0)[None, :]).to(query.dtype)
            scores = tl.dot(query, key, input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which `tl` lacks
            visible = (seen[None, :] <= own[:, None]) & (seen[None, :] >= first_visible[:, None])
            scores = tl.where(visible, scores, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp(scores - new_top[:, None])
            fade = tl.exp(top - new_top)
            value_mask = exists[:, None] & (value_dims[None, :] < VALUE_DIM)
            value = tl.load(values + cached[:, None] * VALUE_DIM + value_dims[None, :], value_mask, other=0.0)
            if INT8:
                value = (value * tl.load(value_scales + cached, exists, other=0.0)[:, None]).to(query.dtype)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            total = total * fade + tl.sum(weights, 1)
            top = new_top
        out_mask = real[:, None] & (value_dims[None, :] < VALUE_DIM)
        tl.store(out + place[:, None] * VALUE_DIM + value_dims[None, :], mixed / total[:, None], out_mask)
