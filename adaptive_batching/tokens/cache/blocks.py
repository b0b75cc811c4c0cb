"""The pool of KV blocks: which are in use, which are cached, and which are empty."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """Reference-counted blocks, made of pages of equal size. A block has the number of its first page.

    One that is listed under a key can be found by it. If it is also full, it stays cached after its last reference has
    gone, until its pages are needed.
    """

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count  # pages
        self.free = count  # those that are empty or only cached
        self.block_size = block_size
        self.pages: dict[int, list[int]] = {}  # by block
        self.references = [0] * count
        self.filled = [0] * count  # the tokens that each block holds
        self.listed: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._empty = list(reversed(range(count)))  # a stack, so that memory already touched is used first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def take(self, page_count: int) -> int:
        """A new block. That many pages must be free."""
        while len(self._empty) < page_count:
            self._empty_out(self._cached.popitem(last=False)[0])
        pages = [self._empty.pop() for _ in range(page_count)]
        block = pages[0]
        self.pages[block] = pages
        self.references[block] = 1
        self.filled[block] = 0
        self.free -= page_count
        return block

    def share(self, block: int) -> None:
        if not self.references[block]:
            del self._cached[block]
            self.free -= len(self.pages[block])
        self.references[block] += 1

    def release(self, block: int) -> None:
        self.references[block] -= 1
        if self.references[block]:
            return
        self.free += len(self.pages[block])
        if block in self._keys and self.is_full(block):
            self._cached[block] = None
        else:
            self._empty_out(block)

    def is_full(self, block: int | None) -> bool:
        return block is not None and self.filled[block] == self.block_size

    def enlist(self, block: int, key: Hashable) -> None:
        """Unless another block has this key already."""
        if key not in self.listed:
            self.listed[key] = block
            self._keys[block] = key

    def unlist(self, block: int | None) -> None:
        if block in self._keys:
            del self.listed[self._keys.pop(block)]

    def drop(self, key: Hashable) -> None:
        """Unlist any block that has this key. If it is only cached, its pages are the next to be taken."""
        block = self.listed.get(key)
        self.unlist(block)
        if block is not None and block in self._cached:
            del self._cached[block]
            self._empty_out(block)

    def _empty_out(self, block: int) -> None:
        self.unlist(block)
        self._empty += reversed(self.pages.pop(block))
