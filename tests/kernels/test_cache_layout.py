import itertools
import random

import pytest
import torch

from adaptive_batching.tokens.cache.windows import most_pages
from bentobelt.graph.nodes import KVCache
from bentobelt.kernels.cache_layout import MAX_TABLES, CacheLayout
from bentobelt.loading import backends
from bentobelt.loading.options import LoadOptions

GEMMA_4_31B = ([KVCache(16, 256, 256, window=1024)] * 5 + [KVCache(4, 512, 512)]) * 10


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("frees", "chunk", "gigabytes"), [(False, 1, 28.8), (True, 1, 3.5), (True, 512, 3.9)])
def test_gemma_4_takes_an_eighth_at_32000_tokens_once_its_windows_are_freed(device, frees, chunk, gigabytes):
    size = backends.cache_size(GEMMA_4_31B, torch.bfloat16, LoadOptions(torch.device(device), frees_windows=frees))
    page_bytes = 16 * size.token_bytes // len(size.windows)
    assert most_pages(32_000, size.windows, chunk, 16) * page_bytes / 1e9 == pytest.approx(gigabytes, rel=0.02)


@pytest.mark.parametrize("seed", range(30))
def test_no_two_layers_overlap_and_each_is_in_a_table_of_its_own_window(seed):
    chance = random.Random(seed)
    kinds = [KVCache(chance.randint(1, 8), 8, 8, chance.choice([0, 5, 64])) for _ in range(3)]
    caches = chance.choices(kinds, [chance.random() ** 3 for _ in kinds], k=chance.randint(1, 90))
    layout = CacheLayout.plan(caches, lambda cache: cache.kv_heads, frees=True)
    assert [layout.windows[layer.table] for layer in layout.layers] == [cache.window for cache in caches]
    taken = [(layer.table, layer.offset + byte) for layer in layout.layers for byte in range(layer.cache.kv_heads)]
    assert len(set(taken)) == len(taken)
    assert set(taken) <= set(itertools.product(range(len(layout.windows)), range(layout.page_token_bytes)))
    assert len(layout.windows) <= 2 * MAX_TABLES
