"""The KV cache, in the layout that `attention` reads."""

from collections.abc import Sequence
from functools import partial

import torch

from bentobelt.graph.nodes import KVCache
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.cpu import attention, tile
from bentobelt.kernels.cpu.buffers import Fields
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, TALL, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.storing import SCALES_BYTES
from bentobelt.kernels.interface import Capacity

RUN_LENGTH = 2 * TALL  # prompt tokens that attend together, reading each key once
SPARE_BYTES = WIDTH * WIDTH * FLOAT_BYTES  # a latent's values are read in whole squares


class CpuCache:
    def __init__(self, caches: Sequence[KVCache], dtype: torch.dtype, capacity: Capacity, threads: int) -> None:
        int8 = capacity.int8_cache
        self.layout = CacheLayout.plan(caches, partial(token_bytes, dtype=dtype, int8=int8), capacity.frees_windows)
        self.memory = pages(round_up(capacity.cache_tokens or 1, WIDTH) * self.layout.token_bytes + SPARE_BYTES)
        self.capacity = capacity
        self._threads = threads
        self._kind = _kind(dtype, int8)

    def fields(self, layer: int, heads: int) -> Fields:
        """Those that tell STORE and ATTEND where its cache is."""
        cache, table, offset = self.layout.layers[layer]
        keys = self.memory[offset * WIDTH :]
        return {
            "kind": self._kind,
            "tile": tile.address_for(self._kind),
            "heads": heads,
            "kv_heads": cache.kv_heads,
            "threads": self._threads,
            "is_latent": cache.is_latent,
            "dim": cache.key_dim,
            "value_dim": cache.value_dim,
            "window": cache.window,
            "table": table,
            "page_bytes": self.layout.page_token_bytes * WIDTH,
            "keys": keys,
            "values": keys[cache.kv_heads * _head_bytes(self._kind, cache.key_dim) * WIDTH :],
        }

    def pages(self) -> torch.Tensor:
        """[pages, bytes]"""
        return self.memory[:-SPARE_BYTES].view(-1, self.layout.page_token_bytes * WIDTH)

    def keys(self, layer: int, blocks: Sequence[int]) -> torch.Tensor:
        cache, _, offset = self.layout.layers[layer]
        own = self.pages()[:, offset * WIDTH :][:, : cache.kv_heads * _head_bytes(self._kind, cache.key_dim) * WIDTH]
        heads: torch.Tensor = own[list(blocks)].view(len(blocks), cache.kv_heads, -1)
        if self._kind == tile.FLOAT32:
            return heads.view(torch.float32).view(*heads.shape[:2], -1, WIDTH).permute(0, 3, 1, 2).flatten(0, 1)
        assert self._kind == tile.SHORTS  # bytes have been rotated
        pairs = heads[..., :-SCALES_BYTES].view(torch.int16).view(*heads.shape[:2], -1, WIDTH, 2).permute(0, 3, 1, 2, 4)
        scales = heads[..., -SCALES_BYTES:].view(torch.float32).transpose(1, 2)
        return (pairs.flatten(3)[..., : cache.key_dim] * scales[..., None]).flatten(0, 1)

    def scratch_floats(self, layer: int, heads: int) -> int:
        cache = self.layout.layers[layer].cache
        group = min(heads // cache.kv_heads, attention.MAX_GROUP)
        return attention.scratch_floats(RUN_LENGTH * group, max(cache.key_dim, cache.value_dim))


def token_bytes(cache: KVCache, dtype: torch.dtype, int8: bool) -> int:
    kind = _kind(dtype, int8)
    values = 0 if cache.is_latent else _head_bytes(kind, round_up(cache.value_dim, WIDTH))
    return cache.kv_heads * (_head_bytes(kind, cache.key_dim) + values)


def _kind(dtype: torch.dtype, int8_cache: bool) -> int:
    """`dtype` is that of the weights."""
    return tile.BYTES if int8_cache else tile.FLOAT32 if dtype == torch.float32 else tile.SHORTS


def _head_bytes(kind: int, dim: int) -> int:
    if kind == tile.FLOAT32:
        return dim * FLOAT_BYTES
    return round_up(dim, 2) // 2 * tile.entry_bytes(kind) + FLOAT_BYTES
