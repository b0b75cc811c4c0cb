"""Putting one step's chunks together."""

from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.budget import StepBudget
from adaptive_batching.tokens.limits import MIN_CHUNK
from adaptive_batching.tokens.plan import Chunk
from adaptive_batching.tokens.sequence import Sequence


class StepBuilder:
    """It changes neither the sequences nor the pool.

    A step stores all its keys and values before it attends. So a chunk may skip the tokens that an earlier chunk of
    the same step will put into a block that they share.
    """

    def __init__(self, pool: BlockPool, budget: StepBudget) -> None:
        self.budget = budget
        self.chunks: list[Chunk] = []
        self._pool = pool
        self._planned_fill: dict[int, int] = {}  # by block, the tokens that it will hold after this step

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """Each gets a token. One that a grammar has given several gets them all, if that leaves room for the rest."""
        for number, sequence in enumerate(sequences, 1):
            kept_for_others = len(sequences) - number + MIN_CHUNK
            start = self._pool.tables[sequence].computed
            count = min(len(sequence.tokens) - start, max(1, self.budget.tokens_left - kept_for_others))
            self.budget.spend_on_decode(start, count)
            self._add(sequence, start, count)

    def add_prefills(self, sequences: list[Sequence]) -> None:
        """Each in turn gets as many tokens as still fit."""
        for sequence in sequences:
            if sequence.awaits_last_token:
                continue
            table = self._pool.tables[sequence]
            start = table.computed
            if not sequence.needs_prompt_logits:
                last = len(sequence.tokens) - 1  # which it must compute itself, for its logits
                start = min(self.first_missing(table.blocks, start), last)
            if count := self.budget.room(sequence, start):
                self.budget.spend_on_prefill(sequence, start, count)
                self._add(sequence, start, count)

    def first_missing(self, blocks: list[int], start: int = 0) -> int:
        """The first position, from `start` on, that these blocks neither hold nor are planned to."""
        size = self._pool.block_size
        for index in range(start // size, len(blocks)):
            block = blocks[index]
            filled = max(self._pool.filled[block], self._planned_fill.get(block, 0))
            if filled < size:
                return index * size + filled
        return len(blocks) * size

    def _add(self, sequence: Sequence, start: int, count: int) -> None:
        stop = start + count
        samples = stop == len(sequence.tokens)
        logit_count = 1 if samples else 0
        if sequence.needs_prompt_logits:
            logit_count = count
        blocks = tuple(self._pool.tables[sequence].blocks)
        chunk = Chunk(sequence.id, tuple(sequence.tokens[start:stop]), start, blocks, logit_count, samples)
        self.chunks.append(chunk)
        for block, filled in self._pool.fill_after(chunk).items():
            self._planned_fill[block] = max(filled, self._planned_fill.get(block, 0))
