"""Paged attention for prompts and for decoding, in one kernel."""

import triton
import triton.language as tl

from bentobelt.kernels.cuda.fused import SCALE_BYTES


# Numbers that change from step to step, and indices that lie anywhere in one tensor, must cause no new compilation.
@triton.jit(do_not_specialize=["window", "chunk_size", "splits", "least_share", "runs", "tables", "sees_until"])
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    sees_until: tl.tensor,
    scale: float,
    softcap: float,
    window: int,
    chunk_size: int,
    splits: int,
    least_share: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    RUN_FIELDS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    CAPPED: tl.constexpr,
    SINKS: tl.constexpr,
    REACH: tl.constexpr,
    CROSS: tl.constexpr,
    AHEAD: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    """A program takes one run, one kv_head, and TILE_QUERIES of the run's (token, head in the group) pairs.

    queries and out are [rows, heads, dim]; the rest is a `LayerCache`, whose pages are PAGE_STRIDE keys apart. The
    WIDTHs are powers of two, and a wider key is read in pieces. Positions are read TILE_POSITIONS at a time, in order,
    under a running softmax. `window` and `chunk_size` are larger than any position when they do not apply. A
    `bias` of this REACH is as in `ops.attend`. With CROSS, all of a run's rows see up to its position. With AHEAD, each
    row sees the positions before its `sees_until`.

    With several `splits`, a program takes one part of the positions, of `least_share` or more, so a short sequence
    leaves some with none. It leaves its top score and total in partial_weights, for `join_splits`, and unless that
    total is 0, its weighted sum of values in partial_sums [rows, heads, splits, dim].
    """
    run = runs + tl.program_id(0) * RUN_FIELDS
    kv_head = tl.program_id(1)
    first_pair = tl.program_id(2) // splits * TILE_QUERIES
    split = tl.program_id(2) % splits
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
        of_query = queries + place[:, None] * KEY_DIM + key_dims[None, :]
        if KEY_DIM <= KEY_WIDTH:
            query = tl.load(of_query, key_dims[None, :] < KEY_DIM, other=0.0)
        own = (position + token * (0 if CROSS else 1)).to(tl.int32)
        last_visible = own
        if AHEAD:
            last_visible = tl.load(sees_until + first_row + token).to(tl.int32) - 1
        first_visible = tl.maximum(own - window + 1, own - own % chunk_size)
        first_block = tl.min(first_visible, 0) // BLOCK_SIZE
        last_block = tl.max(last_visible, 0) // BLOCK_SIZE
        share = tl.maximum(((last_block - first_block) // splits + 1) * BLOCK_SIZE, least_share)
        begin = first_block * BLOCK_SIZE + split * share
        end = tl.minimum(begin + share, tl.max(last_visible, 0) + 1)

        top = tl.full([TILE_QUERIES], -1e30, tl.float32)  # finite, since a query may see nothing in the first tile
        total = tl.zeros([TILE_QUERIES], tl.float32)
        if SINKS:
            top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), top)
            total += tl.where(split == 0, 1.0, 0.0)
        mixed = tl.zeros([TILE_QUERIES, VALUE_WIDTH], tl.float32)
        for start in range(begin, end, TILE_POSITIONS):
            seen = start + tl.arange(0, TILE_POSITIONS)
            exists = seen < end
            block = tl.load(tables + table_start + seen // BLOCK_SIZE, exists, other=0)
            page = block * PAGE_STRIDE
            in_page = seen % BLOCK_SIZE * KV_HEADS + kv_head
            of_scale = page // SCALE_BYTES + in_page

            of_key = keys + (page + in_page * KEY_DIM)[None, :] + key_dims[:, None]
            if KEY_DIM <= KEY_WIDTH:
                key = tl.load(of_key, exists[None, :] & (key_dims[:, None] < KEY_DIM), other=0.0)
                scores = tl.dot(query, key.to(query.dtype), input_precision="ieee")
            else:
                scores = tl.zeros([TILE_QUERIES, TILE_POSITIONS], tl.float32)
                for dim in range(0, KEY_DIM, KEY_WIDTH):
                    piece = tl.load(of_query + dim, dim + key_dims[None, :] < KEY_DIM, other=0.0)
                    key = tl.load(of_key + dim, exists[None, :] & (dim + key_dims[:, None] < KEY_DIM), other=0.0)
                    scores += tl.dot(piece, key.to(piece.dtype), input_precision="ieee")
            if INT8:
                scores *= tl.load(key_scales + of_scale, exists, other=0.0)[None, :]
            scores *= scale
            if REACH:
                distance = tl.minimum(tl.maximum(seen[None, :] - own[:, None], -REACH), REACH)
                scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + distance)
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh, which `tl` lacks
            visible = (
                exists[None, :] & (seen[None, :] <= last_visible[:, None]) & (seen[None, :] >= first_visible[:, None])
            )
            scores = tl.where(visible, scores, float("-inf"))

            new_top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp(scores - new_top[:, None])
            fade = tl.exp(top - new_top)
            value_mask = exists[:, None] & (value_dims[None, :] < VALUE_DIM)
            of_value = (page + in_page * VALUE_STRIDE)[:, None] + value_dims[None, :]
            value = tl.load(values + of_value, value_mask, other=0.0)
            if INT8:
                value = (value * tl.load(value_scales + of_scale, exists, other=0.0)[:, None]).to(out.dtype.element_ty)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            total = total * fade + tl.sum(weights, 1)
            top = new_top
        out_mask = real[:, None] & (value_dims[None, :] < VALUE_DIM)
        if splits > 1:
            part = place * splits + split
            tl.store(partial_sums + part[:, None] * VALUE_DIM + value_dims[None, :], mixed, out_mask & (begin < end))
            tl.store(partial_weights + 2 * part, top, real)
            tl.store(partial_weights + 2 * part + 1, total, real)
        else:
            tl.store(out + place[:, None] * VALUE_DIM + value_dims[None, :], mixed / total[:, None], out_mask)


@triton.jit(do_not_specialize=["splits"])
def join_splits(
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    out: tl.tensor,
    splits: int,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """A program takes one head of one row."""
    place = tl.program_id(0).to(tl.int64)
    exists = tl.arange(0, MAX_SPLITS) < splits
    parts = place * splits + tl.arange(0, MAX_SPLITS)
    tops = tl.load(partial_weights + 2 * parts, exists, other=-1e30)
    totals = tl.load(partial_weights + 2 * parts + 1, exists, other=0.0)
    fades = tl.exp(tops - tl.max(tops, 0))
    dims = tl.arange(0, VALUE_WIDTH)
    real = dims < VALUE_DIM
    sums = tl.load(
        partial_sums + parts[:, None] * VALUE_DIM + dims[None, :], (totals > 0)[:, None] & real[None, :], other=0.0
    )
    tl.store(out + place * VALUE_DIM + dims, tl.sum(sums * fades[:, None], 0) / tl.sum(totals * fades, 0), real)
