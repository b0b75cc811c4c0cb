"""Putting one step's chunks together."""

from adaptive_batching.tokens.budget import StepBudget
from adaptive_batching.tokens.cache.manager import Allocation, BlockTable, CacheManager
from adaptive_batching.tokens.limits import MIN_CHUNK
from adaptive_batching.tokens.plan import Chunk
from adaptive_batching.tokens.sequence import Sequence


class StepBuilder:
    """It changes neither the sequences nor the cache.

    A step stores all its keys and values before it attends. So a chunk may skip the tokens that an earlier chunk of
    the same step will put into a block that they share.
    """

    def __init__(self, cache: CacheManager, budget: StepBudget) -> None:
        self.budget = budget
        self.chunks: list[Chunk] = []
        self._cache = cache
        self._planned_fill: dict[int, int] = {}  # by block, the tokens that it will hold after this step

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """Each gets a token. One that a grammar has given several gets them all, if that leaves room for the rest."""
        for number, sequence in enumerate(sequences, 1):
            kept_for_others = len(sequences) - number + MIN_CHUNK
            start = self._cache.allocations[sequence].computed
            count = min(len(sequence.tokens) - start, max(1, self.budget.tokens_left - kept_for_others))
            self.budget.spend(start, count)
            self._add(sequence, start, count)

    def add_prefills(self, sequences: list[Sequence]) -> None:
        """Each in turn gets as many tokens as still fit."""
        for sequence in sequences:
            allocation = self._cache.allocations[sequence]
            start = allocation.computed
            end = min(len(sequence.tokens), self._cache.room(sequence))
            if sequence.awaits_last_token or end <= start:
                continue
            if not sequence.needs_prompt_logits:
                start = min(self.first_missing(allocation), end - 1)  # the last it must compute itself, for its logits
            if count := min(self.budget.room(sequence, start), end - start):
                self.budget.spend_on_prefill(sequence, start, count)
                self._add(sequence, start, count)

    def first_missing(self, allocation: Allocation) -> int:
        """The first position that is yet to be computed, and that some table neither holds nor is planned to.

        A recurrent layer must go through every token from its last state on, and an encoder through all of its source.
        """
        if self._cache.states:
            return allocation.computed
        missing = min(self._first_missing(table, allocation.computed) for table in allocation.tables)
        return missing if missing >= allocation.source_length else allocation.computed

    def _first_missing(self, table: BlockTable, start: int) -> int:
        size = self._cache.block_size
        for index in range(start // size, table.end):
            block = table.blocks[index - table.first]
            filled = max(self._cache.pool.filled[block], self._planned_fill.get(block, 0))
            if filled < size:
                return index * size + filled
        return table.end * size

    def _add(self, sequence: Sequence, start: int, count: int) -> None:
        stop = start + count
        samples = stop == len(sequence.tokens)
        logit_count = 1 if samples else 0
        if sequence.needs_prompt_logits:
            logit_count = count
        tables = self._cache.page_tables(sequence, start)
        self.chunks.append(Chunk(sequence.id, tuple(sequence.tokens[start:stop]), start, tables, logit_count, samples))
        for block, filled in self._cache.fill_after(sequence, start, stop).items():
            self._planned_fill[block] = max(filled, self._planned_fill.get(block, 0))
