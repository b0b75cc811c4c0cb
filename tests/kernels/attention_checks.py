"""Checks of any backend's attention against the oracle."""

import numpy as np
import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Attention, Capacity
from bentobelt.kernels.pytorch.backend import AttentionOptions
from tests.kernels import oracle

CAPACITY = Capacity(cache_tokens=1024, context=256, step_tokens=256, sequences=4)
LAYERS = {
    "bare": {"window": 0, "rotates": False, "norms": False},
    "full": {"window": 21, "rotates": True, "norms": True},
    "capped": {"window": 0, "rotates": True, "norms": False, "rotary_dim": 10, "scale": 0.3, "softcap": 1.5},
}
OPTIONS = [{}, {"window": 21}, {"segment": 24}, {"softcap": 2.0, "sinks": True}]
HEAD_SHAPES = [(6, 2, 64, 64), (2, 2, 24, 10)]  # heads, kv_heads, key_dim, value_dim


def exact(tensor):
    return tensor.double().cpu().numpy()


def check_attend(kernels, tolerance, window, rotates, norms, rotary_dim=24, scale=24**-0.5, softcap=0.0):
    """Two sequences, in chunks and interleaved blocks, through the kernel interface. The input is an embedding."""
    heads, kv_heads, dim, eps = 4, 2, 24, 1e-3
    lengths = [41, 6]
    chance = torch.Generator().manual_seed(0)
    qkv = torch.randn(sum(lengths), heads + 2 * kv_heads, dim, generator=chance).bfloat16().float()
    query_weight, key_weight = 1 + 0.3 * torch.randn(2, dim, generator=chance)
    frequencies = 0.7 ** np.arange(rotary_dim // 2)
    angles = torch.tensor(np.outer(np.arange(CAPACITY.context), frequencies))

    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        window=window,
        rotary=kernels.vector(torch.cat([angles.cos(), angles.sin()], 1)) if rotates else None,
        query_norm_weight=kernels.vector(query_weight) if norms else None,
        key_norm_weight=kernels.vector(key_weight) if norms else None,
        eps=eps,
        scale=scale,
        rotary_dim=rotary_dim,
        softcap=softcap,
    )
    table = kernels.matrix(qkv.flatten(1))
    state = kernels.attention_state(attention)
    forward = kernels.compile(lambda: kernels.logit_rows(kernels.attend(kernels.embed(table), state)))
    texts = [range(lengths[0]), range(lengths[0], sum(lengths))]
    found = np.full((sum(lengths), heads * dim), np.nan)
    for bounds in ([(0, 33), (0, 2)], [(33, 40), (2, 5)], [(40, 41), (5, 6)]):
        spans = [
            Span(index, texts[index][start:end], start, range(20 + index, 0, -2), end - start)
            for index, (start, end) in enumerate(bounds)
        ]
        found[[token for span in spans for token in span.tokens]] = exact(forward(spans))

    for text in texts:
        queries, keys, values = np.split(exact(qkv)[text], [heads, heads + kv_heads], axis=1)
        if norms:
            queries = oracle.rms_norm(queries, exact(query_weight), eps)
            keys = oracle.rms_norm(keys, exact(key_weight), eps)
        if rotates:
            queries = oracle.rotate(queries, frequencies)
            keys = oracle.rotate(keys, frequencies)
        expected = oracle.attention(queries, keys, values, scale, window, softcap=softcap)
        np.testing.assert_allclose(found[text], expected.reshape(len(text), -1), atol=tolerance, rtol=0)


def check_paged_attention(kernels, tolerance, options, shape):
    """What the paged path calls: prompts beside a decode, and then decodes alone, on a cache of noise."""
    heads, kv_heads, key_dim, value_dim = shape
    torch.manual_seed(0)
    cache = kernels.cache(kv_heads, key_dim, value_dim)
    cache.keys.normal_()
    cache.values.normal_()
    ours = dict(options)
    theirs = dict(options)
    if "sinks" in options:
        ours["sinks"] = torch.randn(heads, device=kernels.device)
        theirs["sinks"] = exact(ours["sinks"])

    for counts_and_starts in ([(70, 30), (1, 140), (5, 0)], [(1, 0), (1, 77)]):
        spans = [
            Span(0, [0] * count, start, range(60 - index, 0, -3), 1)
            for index, (count, start) in enumerate(counts_and_starts)
        ]
        counts = [len(span.tokens) for span in spans]
        queries = torch.randn(sum(counts), heads, key_dim).to(kernels.device, kernels.dtype)
        kernels.begin(spans)
        found = kernels.paged_attention(queries, cache, AttentionOptions(0.2, **ours))
        for span, own_queries, own_found in zip(spans, queries.split(counts), found.split(counts), strict=True):
            keys = _unpaged(cache.keys, span, kernels.block_size)
            values = _unpaged(cache.values, span, kernels.block_size)
            expected = oracle.attention(exact(own_queries), keys, values, 0.2, **theirs)
            np.testing.assert_allclose(exact(own_found), expected, atol=tolerance, rtol=0)


def _unpaged(slots, span, block_size):
    blocks = exact(slots.unflatten(0, (-1, block_size)))
    return np.concatenate([blocks[block] for block in span.blocks])[: span.start + len(span.tokens)]
