"""Checks of any backend's attention against the oracle."""

from dataclasses import replace

import numpy as np
import torch

from bentobelt.graph import ops
from bentobelt.graph.nodes import KVCache, Rotary
from bentobelt.kernels.batch import Span, block_tables
from bentobelt.kernels.interface import AttentionOptions, Capacity
from tests.kernels import oracle, running

CAPACITY = Capacity(cache_tokens=1024, context=256, step_tokens=256, sequences=4)
LAYERS = {
    "bare": {"window": 0, "rotates": False, "norms": False},
    "full": {"window": 21, "rotates": True, "norms": True},
    "capped": {"window": 0, "rotates": True, "norms": False, "rotary_dim": 10, "scale": 0.3, "softcap": 1.5},
}
OPTIONS = [{}, {"window": 21}, {"chunk_size": 24}, {"softcap": 2.0, "sinks": True}]
HEAD_SHAPES = [(6, 2, 64, 64), (2, 2, 24, 10)]  # heads, kv_heads, key_dim, value_dim


def exact(tensor):
    return tensor.double().cpu().numpy()


def check_attend(
    backend, tolerance, window, rotates, norms, rotary_dim=24, scale=24**-0.5, softcap=0.0, capacity=CAPACITY
):
    """Two sequences, in chunks and interleaved blocks, through a program."""
    heads, kv_heads, dim, eps = 4, 2, 24, 1e-3
    lengths = [41, 6]
    chance = torch.Generator().manual_seed(0)
    qkv = torch.randn(sum(lengths), heads + 2 * kv_heads, dim, generator=chance).bfloat16().float()
    query_weight, key_weight = 1 + 0.3 * torch.randn(2, dim, generator=chance)
    frequencies = 0.5 ** np.arange(rotary_dim // 2)  # whose angles are exact in float32

    def layer(x):
        queries, keys, values = ops.split(x, [heads * dim, kv_heads * dim, kv_heads * dim])
        if norms:
            queries, keys = ops.rms_norm(queries, "query", eps, dim), ops.rms_norm(keys, "key", eps, dim)
        if rotates:
            queries, keys = (ops.rope(each, dim, Rotary(tuple(frequencies))) for each in (queries, keys))
        return ops.attend(queries, keys, values, dim, scale, window, softcap)

    decoder = running.decoder_of(backend, layer, qkv.flatten(1), capacity, query=query_weight, key=key_weight)
    texts = [range(lengths[0]), range(lengths[0], sum(lengths))]
    found = np.full((sum(lengths), heads * dim), np.nan)
    for bounds in ([(0, 33), (0, 2)], [(33, 40), (2, 5)], [(40, 41), (5, 6)]):
        spans = [
            Span(
                index,
                texts[index][start:end],
                start,
                block_tables(decoder, range(20 + index, 0, -2), start),
                end - start,
            )
            for index, (start, end) in enumerate(bounds)
        ]
        found[[token for span in spans for token in span.tokens]] = exact(decoder.forward(spans))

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


def check_paged_attention(backend, tolerance, options, shape):
    """Prompts beside a decode, and then decodes alone, on a cache of noise."""
    heads, kv_heads, key_dim, value_dim = shape
    torch.manual_seed(0)
    layers = [KVCache(1, 8, 8), KVCache(kv_heads, key_dim, value_dim, options.get("window", 0))]
    backend.allocate(layers, replace(CAPACITY, frees_windows=False))
    cache = backend.caches[1]
    cache.keys.normal_()
    cache.values.normal_()
    ours = {name: value for name, value in options.items() if name != "window"}
    theirs = dict(options)
    if "sinks" in options:
        ours["sinks"] = torch.randn(heads, device=backend.device)
        theirs["sinks"] = exact(ours["sinks"])

    for counts_and_starts in ([(70, 30), (1, 140), (5, 0)], [(1, 0), (1, 77)]):
        spans = [
            Span(0, [0] * count, start, [range(60 - index, 0, -3)], 1)
            for index, (count, start) in enumerate(counts_and_starts)
        ]
        counts = [len(span.tokens) for span in spans]
        queries = torch.randn(sum(counts), heads, key_dim).to(backend.device, backend.dtype)
        backend.begin(spans)
        found = backend.paged_attention(queries, cache, AttentionOptions(0.2, **ours))
        for span, own_queries, own_found in zip(spans, queries.split(counts), found.split(counts), strict=True):
            keys = _unpaged(cache.keys, span)
            values = _unpaged(cache.values, span)
            expected = oracle.attention(exact(own_queries), keys, values, 0.2, **theirs)
            np.testing.assert_allclose(exact(own_found), expected, atol=tolerance, rtol=0)


def _unpaged(pages, span):
    return np.concatenate(exact(pages)[list(span.tables[0])])[: span.start + len(span.tokens)]
