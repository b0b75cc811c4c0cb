"""Where each layer's keys and values lie in the KV cache.

The cache is a number of pages of one size. A page holds one block of tokens for some layers that have the same window.
So a sequence has several block tables, and a page that is freed behind a window can serve any of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bentobelt.graph.nodes import KVCache

PAGE_SLACK = 1.04  # by which a page may grow to hold one more layer, as where their scales make layers a little unequal
MAX_TABLES = 16  # roughly. Each costs the host some time in every step


class LayerPlace(NamedTuple):
    cache: KVCache
    table: int
    offset: int  # in a page, in bytes for each token of the block


@dataclass(frozen=True)
class CacheLayout:
    layers: tuple[LayerPlace, ...]
    windows: tuple[int, ...]  # for each table, behind which its blocks are freed. In falling order, but with 0 first
    page_token_bytes: int  # a page's size, over that of a block

    @property
    def token_bytes(self) -> int:
        """Of a token that every layer still holds."""
        return len(self.windows) * self.page_token_bytes

    @cached_property
    def holds_source(self) -> bool:
        return any(layer.cache.holds_source for layer in self.layers)

    @classmethod
    def plan(cls, caches: Sequence[KVCache], token_bytes: Callable[[KVCache], int], frees: bool) -> "CacheLayout":
        """A page is as large as the smallest group of layers. Unless windows are to be freed, all are one group."""
        groups: dict[int, dict[int, int]] = {}  # by window, the size of each layer
        for layer, cache in enumerate(caches):
            groups.setdefault(cache.window if frees else 0, {})[layer] = token_bytes(cache)
        totals = [sum(sizes.values()) for sizes in groups.values()]
        page = max(min(totals, default=1), sum(totals) // MAX_TABLES, *map(token_bytes, caches))
        page = int(page * PAGE_SLACK)
        places = {}
        windows: list[int] = []
        used = 0
        for window in sorted(groups, key=lambda window: (window != 0, -window)):
            offset = page
            for layer, size in groups[window].items():
                if offset + size > page:
                    windows.append(window)
                    offset = 0
                places[layer] = LayerPlace(caches[layer], len(windows) - 1, offset)
                offset += size
                used = max(used, offset)
        return cls(tuple(places[layer] for layer in sorted(places)), tuple(windows) or (0,), used)
