"""The KV cache, in the layout that `attention` reads."""

from collections.abc import Sequence
from functools import partial

import torch

from bentobelt.graph.nodes import KVCache
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.cpu import attention, tile
from bentobelt.kernels.cpu.buffers import Fields
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HAS_FLOAT16, TALL, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.interface import Capacity

RUN_LENGTH = 2 * TALL  # prompt tokens that attend together, reading each key once
SPARE_BYTES = WIDTH * WIDTH * FLOAT_BYTES  # a latent's values are read in whole squares
KINDS = {  # by the dtype of the weights
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16 if HAS_FLOAT16 else tile.FLOAT32,
    torch.int16: tile.FLOAT16 if HAS_FLOAT16 else tile.BFLOAT16,
}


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
        dtype = next(each for each in (torch.float32, torch.bfloat16, torch.float16) if KINDS[each] == self._kind)
        own = self.pages()[:, offset * WIDTH :][:, : cache.kv_heads * _head_bytes(self._kind, cache.key_dim) * WIDTH]
        panels = own[list(blocks)].view(dtype).view(-1, cache.kv_heads, cache.key_dim, WIDTH)
        return panels.permute(0, 3, 1, 2).flatten(0, 1).float()

    def scratch_floats(self, layer: int, heads: int) -> int:
        cache = self.layout.layers[layer].cache
        group = min(heads // cache.kv_heads, attention.MAX_GROUP)
        return attention.scratch_floats(RUN_LENGTH * group, max(cache.key_dim, cache.value_dim), self.capacity.context)


def token_bytes(cache: KVCache, dtype: torch.dtype, int8: bool) -> int:
    kind = _kind(dtype, int8)
    values = 0 if cache.is_latent else _head_bytes(kind, round_up(cache.value_dim, WIDTH))
    return cache.kv_heads * (_head_bytes(kind, cache.key_dim) + values)


def _kind(dtype: torch.dtype, int8_cache: bool) -> int:
    return tile.INT8 if int8_cache else KINDS[dtype]


def _head_bytes(kind: int, entries: int) -> int:
    scale = FLOAT_BYTES if kind == tile.INT8 else 0
    return entries * tile.entry_bytes(kind) + scale
