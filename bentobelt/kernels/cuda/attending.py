"""Launching the attention kernel."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from bentobelt.kernels.batch import RUN_FIELDS
from bentobelt.kernels.cuda.attention import join_splits, paged_attention
from bentobelt.kernels.cuda.card import MAX_REGISTERS, Card, width_of
from bentobelt.kernels.cuda.products import or_unread
from bentobelt.kernels.interface import AttentionOptions
from bentobelt.kernels.reference.cache import LayerCache

ENDLESS = 2**30  # a window or a chunk that no position reaches
MAX_SPLITS = 32
PROGRAMS_PER_PROCESSOR = 2
LONG_SPLITS = 8  # of a long context among many short ones, which would otherwise be the last to finish by far
LONG_SHARE = 1024  # positions
MAX_SPLIT_ROWS = 512  # a larger step is mostly prompts, and its partial sums would take much memory


class Runs(NamedTuple):
    """What attends, and to which pages."""

    runs: Tensor  # [runs, RUN_FIELDS]
    tables: Tensor
    longest: int
    context: int  # that no run's positions go past. With 0, they are not split


def attend(card: Card, queries: Tensor, cache: LayerCache, options: AttentionOptions, step: Runs) -> Tensor:
    """`queries` are contiguous, and in the dtype of the result."""
    rows, heads, key_dim = queries.shape
    _, block_size, kv_heads, value_dim = cache.values.shape
    group = heads // kv_heads
    tiles = card.attention_tiles(width_of(key_dim), width_of(value_dim), step.longest == 1, queries.dtype)
    out = queries.new_empty(rows, heads, value_dim)
    programs = kv_heads * (rows if step.longest == 1 else triton.cdiv(rows * group, tiles.queries))
    splits, least_share = splits_for(card, programs, rows, min(step.context, cache.window or ENDLESS))
    parts = rows * heads * splits if splits > 1 else 1
    partial_sums = out.new_empty(parts, value_dim, dtype=torch.float32)
    partial_weights = out.new_empty(parts, 2, dtype=torch.float32)
    paged_attention[len(step.runs), kv_heads, triton.cdiv(step.longest * group, tiles.queries) * splits](
        queries=queries,
        keys=cache.keys,
        values=cache.values,
        key_scales=or_unread(cache.key_scales, out),
        value_scales=or_unread(cache.value_scales, out),
        out=out,
        partial_sums=partial_sums,
        partial_weights=partial_weights,
        runs=step.runs,
        tables=step.tables,
        sinks=or_unread(options.sinks, out),
        bias=or_unread(options.bias, out),
        sees_until=or_unread(options.sees_until, step.tables),
        scale=float(options.scale),
        softcap=float(options.softcap),
        window=cache.window or ENDLESS,
        chunk_size=options.chunk_size or ENDLESS,
        splits=splits,
        least_share=least_share,
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        VALUE_STRIDE=cache.values.stride(2),
        KEY_WIDTH=tiles.key_dims,
        VALUE_WIDTH=width_of(value_dim),
        PAGE_STRIDE=cache.keys.stride(0),
        BLOCK_SIZE=block_size,
        RUN_FIELDS=RUN_FIELDS,
        TILE_QUERIES=tiles.queries,
        TILE_POSITIONS=tiles.positions,
        CAPPED=bool(options.softcap),
        SINKS=options.sinks is not None,
        REACH=0 if options.bias is None else options.bias.shape[1] // 2,
        CROSS=options.is_cross,
        AHEAD=options.sees_until is not None,
        INT8=cache.key_scales is not None,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=MAX_REGISTERS,
    )
    if splits > 1:
        widths = {"VALUE_DIM": value_dim, "VALUE_WIDTH": width_of(value_dim), "MAX_SPLITS": MAX_SPLITS}
        join_splits[(rows * heads,)](partial_sums, partial_weights, out, splits, **widths)
    return out


def splits_for(card: Card, programs: int, rows: int, context: int) -> tuple[int, int]:
    """Into how many parts a context is cut, and their least length. A graph keeps both, whatever its steps' lengths."""
    to_keep_busy = min(MAX_SPLITS, PROGRAMS_PER_PROCESSOR * card.processors // programs) if context else 1
    if to_keep_busy < LONG_SPLITS and context > 2 * LONG_SHARE and rows <= MAX_SPLIT_ROWS:
        return LONG_SPLITS, LONG_SHARE // max(1, to_keep_busy)
    return max(1, to_keep_busy), 0
