"""Putting one step's chunks together."""

from adaptive_batching.tokens.budget import StepBudget
from adaptive_batching.tokens.cache.manager import Allocation, BlockTable, CacheManager
from adaptive_batching.tokens.images import MAX_UNFINISHED, EncodedImages
from adaptive_batching.tokens.limits import MIN_CHUNK
from adaptive_batching.tokens.plan import Chunk, Encoding, ImageKey
from adaptive_batching.tokens.sequence import Image, Sequence


class StepBuilder:
    """It changes neither the sequences nor the cache.

    A step stores all its keys and values before it attends. So a chunk may skip the tokens that an earlier chunk of
    the same step will put into a block that they share.
    """

    def __init__(self, cache: CacheManager, budget: StepBudget, images: EncodedImages) -> None:
        self.budget = budget
        self.chunks: list[Chunk] = []
        self.encodings: list[Encoding] = []
        self._cache = cache
        self._images = images
        self._planned_work: dict[ImageKey, int] = {}  # that will be done of each image after this step
        self._left_unfinished: set[ImageKey] = set()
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
            if count := self._count(sequence, start, end):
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

    def _count(self, sequence: Sequence, start: int, end: int) -> int:
        """Of its tokens from `start` to `end`, that this step computes. Their images are encoded on the way."""
        images = [(index, image) for index, image in enumerate(sequence.images) if image.stop > start]
        for index, image in images:
            if image.start >= min(end, start + self.budget.room(sequence, start)):
                break
            if not self._encode(sequence, index, image):
                end = max(start, image.start)
        stop = min(end, start + self.budget.room(sequence, start))
        for _, image in images:
            if image.is_indivisible and image.start < stop < image.stop:
                is_first = image.start <= start and image.stop <= end and self.budget.allows_whole(image.stop - start)
                stop = image.stop if is_first else max(start, image.start)
        return stop - start

    def _encode(self, sequence: Sequence, index: int, image: Image) -> bool:
        """As far as there is time. Returns whether it is then whole."""
        key = (sequence.salt, image.digest)
        done = self._planned_work.get(key) or self._images.done(key)
        if done == image.work:
            return True
        if not done and len(self._images.unfinished | self._left_unfinished) >= MAX_UNFINISHED:
            return False
        if work := self.budget.spend_on_image(image.work - done, self._images.cost):
            done = self._planned_work[key] = done + work
            self.encodings.append(Encoding(sequence.id, index, key, work, done / image.work))
        if 0 < done < image.work:
            self._left_unfinished.add(key)
        return done == image.work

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
