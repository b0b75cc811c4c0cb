"""KV block accounting, and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from adaptive_batching.tokens.plan import Chunk
from adaptive_batching.tokens.sequence import Sequence


@dataclass(slots=True)
class BlockTable:
    """The blocks of one running sequence."""

    blocks: list[int]
    computed: int = 0  # its tokens whose keys and values are known to be in them


class BlockPool:
    """Reference-counted blocks, found by a digest chained over all the tokens up to their end.

    A block gets its digest as soon as its tokens are known, before they are computed. So sequences that arrive
    together share blocks too: whichever runs first fills them, and the others skip what is filled.
    """

    def __init__(self, count: int, block_size: int, sharing: bool = True) -> None:
        self.count = count
        self.block_size = block_size
        self.tables: dict[Sequence, BlockTable] = {}
        self.references = [0] * count
        self.filled = [0] * count  # the tokens that each block holds
        self._sharing = sharing
        self._digests_of_sequence: defaultdict[Sequence, list[bytes]] = defaultdict(list)
        self._digest_of_block: dict[int, bytes] = {}
        self._block_of_digest: dict[bytes, int] = {}
        self._empty = list(reversed(range(count)))  # a stack, so that memory already touched is used first
        self._cached: OrderedDict[int, None] = OrderedDict()  # unreferenced but full, least recently used first

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._cached)

    def blocks_for(self, tokens: int) -> int:
        return (tokens + self.block_size - 1) // self.block_size

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """The blocks that it could share. Not the one with its last token, which it must compute to get logits."""
        if not self._sharing or sequence.needs_prompt_logits:
            return []
        found = []
        for index in range((len(sequence.tokens) - 1) // self.block_size):
            block = self._block_of_digest.get(self._digest(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def allocate(self, sequence: Sequence) -> None:
        """Give it a table: the blocks that it can share, and new ones for its other tokens."""
        shared = self.find_prefix(sequence)
        for block in shared:
            self._cached.pop(block, None)
            self.references[block] += 1
        self.tables[sequence] = BlockTable(shared)
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Give it blocks for all its tokens, or return False and give it none."""
        table = self.tables[sequence]
        if len(sequence.tokens) // self.block_size == (table.computed - 1) // self.block_size:
            return True  # as in most steps: they are all in the block that it is filling
        missing = self.blocks_for(len(sequence.tokens)) - len(table.blocks)
        if missing > self.free:
            return False
        table.blocks += [self._take_free_block() for _ in range(missing)]
        self._list_blocks(sequence, sequence.known_length)
        return True

    def borrow(self, sequence: Sequence, count: int) -> int:
        """Blocks for up to `count` draft tokens, until `settle`. Returns for how many there is room."""
        table = self.tables[sequence]
        missing = self.blocks_for(len(sequence.tokens) + count) - len(table.blocks)
        table.blocks += [self._take_free_block() for _ in range(min(missing, self.free))]
        return min(count, len(table.blocks) * self.block_size - len(sequence.tokens))

    def settle(self, sequence: Sequence, stop: int) -> None:
        """Its tokens up to `stop` are certain. Blocks that these fill can be shared, and spare ones are taken back."""
        self._list_blocks(sequence, stop)
        blocks = self.tables[sequence].blocks
        while len(blocks) > self.blocks_for(len(sequence.tokens)):
            block = blocks.pop()
            self.references[block] = 0
            self._put_back(block)

    def fill_after(self, chunk: Chunk) -> dict[int, int]:
        """For each block that the chunk writes to, the tokens that it then holds at least."""
        size = self.block_size
        last, offset = divmod(chunk.stop - 1, size)
        fills = dict.fromkeys(chunk.blocks[chunk.start // size : last], size)
        fills[chunk.blocks[last]] = offset + 1
        return fills

    def mark_computed(self, sequence: Sequence, chunk: Chunk) -> None:
        self.tables[sequence].computed = chunk.stop
        for block, filled in self.fill_after(chunk).items():
            self.filled[block] = max(self.filled[block], filled)

    def release(self, sequence: Sequence, keep_cached: bool = True) -> None:
        """Take its table away, if it has one. Last block first, so that a cached prefix is evicted from its end."""
        table = self.tables.pop(sequence, None)
        if table is None:
            return
        for block in reversed(table.blocks):
            self.references[block] -= 1
            if not keep_cached:
                self._unlist(block)
            if not self.references[block]:
                self._put_back(block)

    def forget(self, sequence: Sequence) -> None:
        """It will not run again."""
        self._digests_of_sequence.pop(sequence, None)

    def _take_free_block(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._cached.popitem(last=False)
        self._unlist(block)
        self.references[block] = 1
        self.filled[block] = 0
        return block

    def _put_back(self, block: int) -> None:
        if block in self._digest_of_block and self.filled[block] == self.block_size:
            self._cached[block] = None
        else:
            self._unlist(block)
            self._empty.append(block)

    def _list_blocks(self, sequence: Sequence, stop: int) -> None:
        table = self.tables[sequence]
        if self._sharing:
            for index in range(table.computed // self.block_size, stop // self.block_size):
                self._list(table.blocks[index], self._digest(sequence, index))

    def _list(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of_digest:
            self._block_of_digest[digest] = block
            self._digest_of_block[block] = digest

    def _unlist(self, block: int) -> None:
        if digest := self._digest_of_block.pop(block, None):
            del self._block_of_digest[digest]

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests = self._digests_of_sequence[sequence]
        while len(digests) <= index:
            start = len(digests) * self.block_size
            tokens = array("q", sequence.tokens[start : start + self.block_size])
            # The salt's digest has another length than a block's, so no salt can pass for a prefix.
            before = digests[-1] if digests else hashlib.sha512(sequence.salt).digest()
            digests.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return digests[index]
