"""Each sequence's block tables, and the prefix cache."""

import hashlib
import itertools
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from adaptive_batching.tokens.cache.blocks import BlockPool
from adaptive_batching.tokens.cache.states import StateManager
from adaptive_batching.tokens.cache.windows import first_block, most_pages
from adaptive_batching.tokens.sequence import Sequence, Tier


class Group(NamedTuple):
    """The layers with one kind of cache. They have the same blocks, each of which takes this many pages."""

    window: int
    pages: int


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one group, from its block of index `first` on."""

    group: Group
    first: int = 0
    blocks: list[int] = field(default_factory=list)
    fork: int = 0  # in a group with a window: the index at which it leaves the prefix that it found in the cache
    pinned: list[int] = field(default_factory=list)  # behind its own window, but in that of the fork

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True)
class Allocation:
    tables: list[BlockTable]  # one for each group
    computed: int = 0  # the sequence's tokens that need not be computed again
    source_length: int = 0  # its sequence's


class CacheManager:
    """Blocks are found by a digest that is chained over all the tokens up to their end.

    A block is listed as soon as its tokens are known, before they are computed. So sequences that arrive together share
    blocks too: whichever runs first fills them, and the others skip what is filled.

    `windows` has one entry for each page that a block's worth of tokens takes, in falling order but with 0 first. A
    group with a window holds blocks only for that window, and for the next `chunk` tokens. While there is room, it also
    pins the window at its fork, since the next request with that prefix would miss without it.

    A model with recurrent layers has `state_slots`. It can start only where there is a snapshot of their state. An
    encoder-decoder's sequence can skip its source only if all the blocks of that are filled.
    """

    def __init__(
        self, pool: BlockPool, windows: tuple[int, ...], chunk: int, sharing: bool = True, state_slots: int = 0
    ) -> None:
        self.pool = pool
        self.block_size = pool.block_size
        self.groups = [Group(window, len(list(pages))) for window, pages in itertools.groupby(windows)]
        self.chunk = chunk
        self.allocations: dict[Sequence, Allocation] = {}
        self._windows = windows
        self._sharing = sharing
        self._digests: defaultdict[Sequence, list[bytes]] = defaultdict(list)
        self._awaited: dict[Sequence, tuple[Sequence, int]] = {}  # whom each waits for, and up to what position
        self.states = StateManager(state_slots, pool.block_size, self._digest) if state_slots else None

    def add(self, sequence: Sequence) -> None:
        """It waits or runs from now until `forget`."""
        if self.states:
            self.states.add(sequence)

    def most_pages(self, tokens: int) -> int:
        return most_pages(tokens, self._windows, self.chunk, self.block_size)

    def find_prefix(self, sequence: Sequence) -> Allocation:
        """The blocks that it could share."""
        allocation = Allocation([BlockTable(group) for group in self.groups], source_length=sequence.source_length)
        for table in allocation.tables:
            if not table.group.window:
                table.blocks = self._shareable(sequence, table, 0)
        allocation.computed = self._furthest_hit(sequence, allocation)
        fork = max(allocation.computed // self.block_size, allocation.tables[0].end)
        for table in _with_windows(allocation):
            table.first = self._first_block(table, allocation.computed)
            table.blocks = self._shareable(sequence, table, allocation.computed)
            table.fork = fork
        return allocation

    def allocate(self, sequence: Sequence) -> None:
        """Give it the blocks that it can share, and new ones for its other tokens."""
        allocation = self.allocations[sequence] = self.find_prefix(sequence)
        for table in allocation.tables:
            for block in table.blocks:
                self.pool.share(block)
        if self.states:
            self.states.start(sequence, allocation.computed, fork=allocation.tables[0].end * self.block_size)
        self.grow(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> tuple[int, int] | None:
        """Give it what its parent has computed, in a cache of one table. A page must be free.

        They share the full blocks. If there is another, it is returned with the child's own, which must become a copy.
        """
        own = self.allocations[parent]
        (table,) = own.tables
        full, rest = divmod(own.computed, self.block_size)
        blocks = table.blocks[:full]
        for block in blocks:
            self.pool.share(block)
        self._digests[child] = self._digests[parent][:full]
        self.allocations[child] = Allocation([BlockTable(table.group, blocks=blocks)], own.computed, own.source_length)
        if not rest:
            return None
        blocks.append(self.pool.take(1))
        self.pool.filled[blocks[full]] = rest
        return table.blocks[full], blocks[full]

    def awaits_prefix(self, sequence: Sequence) -> bool:
        """Whether a running sequence is yet to leave what it could start from: a snapshot, or its encoded source."""
        if not (self.states or sequence.source_length):
            return False
        if sequence in self._awaited:  # which saves looking its prefix up at each step
            other, fork = self._awaited[sequence]
            if other in self.allocations and self.allocations[other].computed < fork:
                return True
            del self._awaited[sequence]
        prefix = self.find_prefix(sequence)
        table = prefix.tables[0]
        if sequence.source_length:
            del table.blocks[sequence.source_length // self.block_size :]
        fork = table.end * self.block_size
        if not table.blocks or fork <= prefix.computed:
            return False
        for other, allocation in self.allocations.items():
            own = allocation.tables[0]
            shares = own.first < table.end <= own.end and own.blocks[table.end - 1 - own.first] == table.blocks[-1]
            if shares and allocation.computed < fork and (other.tier is Tier.LIVE or sequence.tier is Tier.BULK):
                self._awaited[sequence] = (other, fork)
                return True
        return False

    def grow(self, sequence: Sequence) -> bool:
        """Give it the blocks for its next step, or return False and give it no new ones."""
        allocation = self.allocations[sequence]
        computed = allocation.computed
        last = allocation.tables[-1]  # which has the shortest window
        is_in_last_block = len(sequence.tokens) // self.block_size == (computed - 1) // self.block_size
        if is_in_last_block and last.first == self._first_block(last, computed):
            return True  # as in most steps
        self._slide_windows(sequence, allocation)
        ends = [self._end(sequence, table, allocation.computed) for table in allocation.tables]
        if not (is_enough := self._extend(allocation, ends)):
            for other in self.allocations.values():
                for table in other.tables:
                    self._move_fork(table, 0)
            is_enough = self._extend(allocation, ends)
        self._list_blocks(sequence, sequence.known_length)
        return is_enough

    def room(self, sequence: Sequence) -> int:
        """The position up to which it has blocks."""
        return min([table.end for table in self.allocations[sequence].tables]) * self.block_size

    def borrow(self, sequence: Sequence, count: int) -> int:
        """Blocks for up to `count` draft tokens, until `settle`. Returns for how many there is room."""
        allocation = self.allocations[sequence]
        for end in range(self.room(sequence) // self.block_size, self._blocks_for(len(sequence.tokens) + count)):
            self._extend(allocation, [end + 1] * len(allocation.tables))
        count = min(count, self.room(sequence) - len(sequence.tokens))
        return self.states.borrow(sequence, count) if self.states else count

    def settle(self, sequence: Sequence, start: int, stop: int) -> None:
        """It has computed these of its own tokens. The blocks that they fill can be shared, and spare ones go back."""
        self._list_blocks(sequence, stop)
        allocation = self.allocations[sequence]
        for table in allocation.tables:
            while table.end > self._blocks_for(len(sequence.tokens)):
                self.pool.release(table.blocks.pop())
        allocation.computed = stop
        if self.states:
            self.states.settle(sequence, stop)
        for block, filled in self.fill_after(sequence, start, stop).items():
            self.pool.filled[block] = max(self.pool.filled[block], filled)

    def fill_after(self, sequence: Sequence, start: int, stop: int) -> dict[int, int]:
        """For each block that these tokens are written to, the tokens that it then holds at least."""
        if stop < sequence.source_length:
            return {}
        start = 0 if start < sequence.source_length else start
        size = self.block_size
        last, offset = divmod(stop - 1, size)
        fills = {}
        for table in self.allocations[sequence].tables:
            for block in table.blocks[start // size - table.first : last - table.first]:
                fills[block] = size
            fills[table.blocks[last - table.first]] = offset + 1
        return fills

    def page_tables(self, sequence: Sequence, start: int) -> tuple[tuple[int, ...], ...]:
        """As a model takes them: one for each of `windows`, from the first block that position `start` sees."""
        tables: list[tuple[int, ...]] = []
        for table in self.allocations[sequence].tables:
            blocks = tuple(table.blocks[self._first_block(table, start) - table.first :])
            tables += [blocks] if table.group.pages == 1 else zip(*map(self.pool.pages.get, blocks), strict=True)
        return tuple(tables)

    def fork_window(self, table: BlockTable) -> list[int]:
        """Those of its blocks that the token at its fork sees."""
        start = self._first_block(table, table.fork * self.block_size)
        return table.pinned + table.blocks[max(0, start - table.first) : max(0, table.fork - table.first)]

    def release(self, sequence: Sequence, keep_cached: bool = True) -> None:
        """Take its blocks, if it has any. Windows and last blocks go first, so a prefix is evicted from its end."""
        allocation = self.allocations.pop(sequence, None)
        if allocation is None:
            return
        if self.states:
            self.states.stop(sequence)
        for table in reversed(allocation.tables):
            if not keep_cached:
                for digest in self._digests[sequence]:
                    self.pool.unlist(self.pool.listed.get((table.group, digest)))
            for block in reversed(table.pinned + table.blocks):
                self.pool.release(block)

    def forget(self, sequence: Sequence, keep_cached: bool = True) -> None:
        """It will not run again."""
        if self.states:
            self.states.forget(sequence, keep_cached)
        self._awaited.pop(sequence, None)
        self._digests.pop(sequence, None)

    def _slide_windows(self, sequence: Sequence, allocation: Allocation) -> None:
        """Free what is behind them. If others have computed more of its prompt by now, skip to there."""
        hit = allocation.computed if self.states else self._furthest_hit(sequence, allocation)
        skips = hit > allocation.computed
        allocation.computed = hit
        for table in _with_windows(allocation):
            first = self._first_block(table, hit)
            behind = len(table.blocks) if skips else first - table.first
            if skips:
                self._move_fork(table, max(table.fork, hit // self.block_size))
            pins = range(self._first_block(table, table.fork * self.block_size), min(table.fork, first))
            for index, block in enumerate(table.blocks[:behind], table.first):
                if index in pins:
                    table.pinned.append(block)
                else:
                    self.pool.release(block)
            table.first = first
            del table.blocks[:behind]
            for block in self._shareable(sequence, table, hit):
                self.pool.share(block)
                table.blocks.append(block)

    def _move_fork(self, table: BlockTable, fork: int) -> None:
        while table.pinned:
            self.pool.release(table.pinned.pop())
        table.fork = fork

    def _furthest_hit(self, sequence: Sequence, allocation: Allocation) -> int:
        """The last block edge at which its whole table is filled, and each window's blocks and any state are cached."""
        hit = allocation.computed
        windows = _with_windows(allocation)
        stop = self._shareable_end(sequence)
        if not (windows or self.states) or stop * self.block_size <= hit:
            return hit
        if not (whole := allocation.tables[0]).group.window:
            start = hit // self.block_size
            stop = start + len(list(itertools.takewhile(self.pool.is_full, whole.blocks[start:stop])))
        cached_from = [table.first for table in windows]  # the index from which no block has been missing
        for index in range(min(cached_from, default=0), stop):
            edge = (index + 1) * self.block_size
            for number, table in enumerate(windows):
                if not self.pool.is_full(self._listed(sequence, table, index)):
                    cached_from[number] = index + 1
            if self.states and not self.states.has_snapshot(sequence, edge):
                continue
            if all(start <= self._first_block(table, edge) for start, table in zip(cached_from, windows, strict=True)):
                hit = max(hit, edge)
        return hit

    def _shareable(self, sequence: Sequence, table: BlockTable, computed: int) -> list[int]:
        """The listed blocks that could follow a table's own."""
        found = []
        for index in range(table.end, min(self._shareable_end(sequence), self._end(sequence, table, computed))):
            block = self._listed(sequence, table, index)
            if block is None:
                break
            found.append(block)
        return found

    def _shareable_end(self, sequence: Sequence) -> int:
        """Not the block with its last token, which it must compute to get logits."""
        if not self._sharing or sequence.needs_prompt_logits:
            return 0
        return (len(sequence.tokens) - 1) // self.block_size

    def _extend(self, allocation: Allocation, ends: list[int]) -> bool:
        """All its tables, or none."""
        missing = [(table, max(0, end - table.end)) for table, end in zip(allocation.tables, ends, strict=True)]
        if sum(table.group.pages * count for table, count in missing) > self.pool.free:
            return False
        for table, count in missing:
            table.blocks += [self.pool.take(table.group.pages) for _ in range(count)]
        return True

    def _list_blocks(self, sequence: Sequence, stop: int) -> None:
        allocation = self.allocations[sequence]
        for table in allocation.tables if self._sharing else ():
            for index in range(allocation.computed // self.block_size, min(stop // self.block_size, table.end)):
                self.pool.enlist(table.blocks[index - table.first], (table.group, self._digest(sequence, index)))

    def _listed(self, sequence: Sequence, table: BlockTable, index: int) -> int | None:
        return self.pool.listed.get((table.group, self._digest(sequence, index)))

    def _first_block(self, table: BlockTable, position: int) -> int:
        return first_block(position, table.group.window, self.block_size)

    def _end(self, sequence: Sequence, table: BlockTable, computed: int) -> int:
        """The index up to which a table should have blocks."""
        length = len(sequence.tokens)
        return self._blocks_for(min(length, computed + self.chunk) if table.group.window else length)

    def _blocks_for(self, tokens: int) -> int:
        return (tokens + self.block_size - 1) // self.block_size

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests = self._digests[sequence]
        while len(digests) <= index:
            start = len(digests) * self.block_size
            tokens = array("q", sequence.tokens[start : start + self.block_size])
            # The salt's digest has another length than a block's, so no salt can pass for a prefix.
            before = digests[-1] if digests else hashlib.sha512(sequence.salt).digest()
            digest = hashlib.sha256(before + tokens.tobytes())
            for image in sequence.images:  # whose tokens are the same for every image
                if start <= image.start < start + self.block_size:
                    digest.update(array("q", [image.start, image.stop]).tobytes() + image.digest)
            digests.append(digest.digest())
        return digests[index]


def _with_windows(allocation: Allocation) -> list[BlockTable]:
    return [table for table in allocation.tables if table.group.window]
