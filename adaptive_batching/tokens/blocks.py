"""KV block accounting, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict

from adaptive_batching.tokens.sequence import Sequence


class BlockPool:
    """Reference-counted blocks of `size` tokens, found by a digest chained over all the tokens before them.

    A block gets its digest as soon as its tokens are known, before they are computed. So sequences that arrive
    together share blocks too: whichever runs first fills them, and the others skip what is filled.
    """

    def __init__(self, count: int, size: int, sharing: bool = True) -> None:
        self.count, self.size, self._sharing = count, size, sharing
        self.references = [0] * count
        self._filled = [0] * count
        self._digest_of: dict[int, bytes] = {}
        self._block_of: dict[bytes, int] = {}
        self._empty = list(reversed(range(count)))  # a stack, so that memory already touched is used first
        self._cached: OrderedDict[int, None] = OrderedDict()  # unreferenced but filled, least recently used first

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._cached)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def find(self, sequence: Sequence) -> list[int]:
        """The blocks that it could share. Not the one with its last token, which it must compute to get logits."""
        found: list[int] = []
        if self._sharing and not sequence.scoring:
            for index in range((len(sequence.tokens) - 1) // self.size):
                if (block := self._block_of.get(self._digest(sequence, index))) is None:
                    break
                found.append(block)
        return found

    def ready(self, blocks: list[int], start: int = 0) -> int:
        """The first position, from `start` on, that these blocks do not hold."""
        for index in range(start // self.size, len(blocks)):
            if (filled := self._filled[blocks[index]]) < self.size:
                return index * self.size + filled
        return len(blocks) * self.size

    def share(self, sequence: Sequence, found: list[int]) -> None:
        for block in found:
            self._cached.pop(block, None)
            self.references[block] += 1
        sequence.blocks = list(found)

    def extend(self, sequence: Sequence) -> bool:
        """Give it blocks for all its tokens, or return False and give it none."""
        missing = self.needed(len(sequence.tokens)) - len(sequence.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            block = self._empty.pop() if self._empty else self._cached.popitem(last=False)[0]
            self._unlist(block)
            self.references[block], self._filled[block] = 1, 0
            sequence.blocks.append(block)
        if self._sharing:
            for index in range(sequence.computed // self.size, len(sequence.tokens) // self.size):
                digest, block = self._digest(sequence, index), sequence.blocks[index]
                if digest not in self._block_of:
                    self._block_of[digest], self._digest_of[block] = block, digest
        return True

    def fill(self, sequence: Sequence, start: int, stop: int) -> None:
        for index in range(start // self.size, self.needed(stop)):
            block = sequence.blocks[index]
            self._filled[block] = max(self._filled[block], min(self.size, stop - index * self.size))

    def unfill(self, sequence: Sequence, start: int, stop: int) -> None:
        for index in range(start // self.size, self.needed(stop)):
            block = sequence.blocks[index]
            self._filled[block] = min(self._filled[block], max(0, start - index * self.size))

    def release(self, sequence: Sequence, keep: bool = True) -> None:
        """Last block first, so that a cached prefix is evicted from its end."""
        for block in reversed(sequence.blocks):
            self.references[block] -= 1
            if not keep:
                self._unlist(block)
            if self.references[block]:
                continue
            if block in self._digest_of and self._filled[block] == self.size:
                self._cached[block] = None
            else:
                self._unlist(block)
                self._empty.append(block)
        sequence.blocks, sequence.computed = [], 0

    def _unlist(self, block: int) -> None:
        if digest := self._digest_of.pop(block, None):
            del self._block_of[digest]

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests = sequence.digests
        while len(digests) <= index:
            tokens = array("q", sequence.tokens[len(digests) * self.size : (len(digests) + 1) * self.size])
            before = digests[-1] if digests else hashlib.sha512(sequence.salt).digest()
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests[index]
