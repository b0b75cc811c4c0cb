"""Attention and RoPE as they are defined. Heads are [rows, heads, dim]."""

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.interface import AttentionOptions


def rotated(heads: Tensor, turns: Tensor) -> Tensor:
    """`turns` are each row's cosines and then its sines."""
    cos, sin = turns[:, None].chunk(2, -1)
    low, high = heads[..., : turns.shape[1]].float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, heads[..., turns.shape[1] :]], -1).to(heads.dtype)


def causal(
    queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, window: int, options: AttentionOptions
) -> Tensor:
    """Keys and values are at the positions `seen`, and the queries at the last of those.

    In the sums, r is a row, h a kv_head, g a head in its group, t a position and d the dim.
    """
    length, kv_heads, _ = keys.shape
    scores = torch.einsum("rhgd,thd->hgrt", queries.unflatten(1, (kv_heads, -1)), keys) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    own = seen[-len(queries) :, None]
    hidden = seen > own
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


def within_texts(qkv: list[Tensor], heads: int, scale: float, bias: Tensor) -> Tensor:
    """On the rows of a padded batch. `bias` is [texts, heads or 1, queries or 1, keys]."""
    q, k, v = (each.reshape(len(bias), bias.shape[3], heads, -1).transpose(1, 2) for each in qkv)
    attended = functional.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=scale)
    return attended.transpose(1, 2).reshape(qkv[0].shape)
