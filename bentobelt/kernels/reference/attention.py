"""Attention and RoPE as they are defined. Heads are [rows, heads, dim]."""

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.graph.nodes import AttendWithin
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.interface import AttentionOptions


def rotated(heads: Tensor, turns: Tensor) -> Tensor:
    """`turns` are each row's cosines and then its sines."""
    cos, sin = turns[:, None].chunk(2, -1)
    low, high = heads[..., : turns.shape[-1]].float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, heads[..., turns.shape[-1] :]], -1).to(
        heads.dtype
    )


def causal(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    seen: Tensor,
    own: Tensor,
    until: Tensor,
    window: int,
    options: AttentionOptions,
) -> Tensor:
    """Keys and values are at the positions `seen`, and the queries at `own`. Each sees those before `until`.

    In the sums, r is a row, h a kv_head, g a head in its group, t a position and d the dim.
    """
    length, kv_heads, _ = keys.shape
    scores = torch.einsum("rhgd,thd->hgrt", queries.unflatten(1, (kv_heads, -1)), keys) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    own = own[:, None]
    if options.bias is not None:
        scores += by_distance(options.bias, seen - own).unflatten(0, (kv_heads, -1))
    hidden = seen >= until[:, None]
    if window:
        hidden |= seen <= own - window
    if options.chunk_size:
        hidden |= seen < own - own % options.chunk_size
    scores = scores.masked_fill(hidden, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(kv_heads, -1, 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., :length]
    return torch.einsum("hgrt,thd->rhgd", weights, values).flatten(1, 2)


def by_distance(bias: Tensor, distances: Tensor) -> Tensor:
    reach = bias.shape[1] // 2
    return bias[:, distances.clamp(-reach, reach) + reach]


def within_texts(
    value: AttendWithin, qkv: list[Tensor], texts: Texts, positions: Tensor, bias: Tensor | None
) -> Tensor:
    """A text at a time."""
    results = []
    pieces = (each.split(list(texts.lengths)) for each in (*qkv, positions))
    for *own, places, seen in zip(*pieces, texts.seen or texts.lengths, strict=True):
        q, k, v = (each.unflatten(1, (-1, value.head_dim)).transpose(0, 1)[None] for each in own)
        mask = None
        if bias is not None or value.window or value.is_causal:
            distances = places[:seen] - places[:, None]
            mask = q.new_zeros(distances.shape) if bias is None else by_distance(bias, distances).to(q.dtype)
            if value.window:
                mask.masked_fill_(distances.abs() >= value.window, -torch.inf)
            if value.is_causal:
                mask.masked_fill_(distances > 0, -torch.inf)
        attended = functional.scaled_dot_product_attention(
            q, k[:, :, :seen], v[:, :, :seen], mask, scale=value.scale, enable_gqa=q.shape != k.shape
        )
        results.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(results)
