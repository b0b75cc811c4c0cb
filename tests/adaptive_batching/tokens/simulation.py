"""The scheduler against a pretend model, whose cache remembers what each slot was computed from."""

import random

from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.sequence import Sequence
from adaptive_batching.tokens.step import Limits, amounts


def step_seconds(chunks):
    tokens, pairs, sequences = amounts(chunks)
    return 0.008 + 0.0012 * tokens + 4e-7 * pairs + 0.0003 * sequences


class Simulation:
    def __init__(self, blocks=1024, block_size=16, seed=0, **limits):
        self.pool = BlockPool(blocks, block_size)
        self.scheduler = Scheduler(Limits(**limits), self.pool)
        self.random = random.Random(seed)
        self.now, self.steps = 0.0, 0
        self.lengths = {}  # of the unfinished
        self.finished, self.refused = [], []
        self.slots, self.chains = {}, {}

    def add(self, prompt, length, most=None, **fields):
        """The pretend model stops after `length` tokens."""
        tokens = [self.random.randrange(1000) for _ in range(prompt)] if isinstance(prompt, int) else list(prompt)
        sequence = Sequence(tokens, most or length, **fields)
        self.lengths[sequence] = length
        if refused := self.scheduler.add(sequence, self.now):
            self.cancel(refused)
            self.refused.append(refused)
        return sequence

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]

    def step(self, fail=False):
        chunks = self.scheduler.schedule(self.now)
        self.steps += 1
        self.check_limits(chunks)
        if fail:
            self.scheduler.rewind(chunks)
            if not self.scheduler.shrink(chunks):
                self.scheduler.isolate(chunks)
        elif chunks:
            self.compute(chunks)
            self.now += step_seconds(chunks)
            self.scheduler.commit(chunks, step_seconds(chunks))
            for chunk in chunks:
                self.advance(chunk.sequence)
        return chunks

    def advance(self, sequence):
        if not sequence.pending:
            sequence.scoring = False
            sequence.tokens.append(self.chain(sequence)[-1] % 1000)
            if sequence.generated >= self.lengths[sequence]:
                self.scheduler.remove(sequence, completed=True)
                self.finished.append(sequence)
                del self.lengths[sequence]

    def finish(self):
        while self.lengths:
            assert self.step(), "sequences wait while nothing runs"
        assert self.pool.free == self.pool.count
        assert not any(self.pool.references)

    def chain(self, sequence):
        chain = self.chains.setdefault(sequence, [])
        while len(chain) < len(sequence.tokens):
            chain.append(hash((chain[-1] if chain else sum(sequence.salt), sequence.tokens[len(chain)])))
        return chain

    def compute(self, chunks):
        size = self.pool.size
        for chunk in chunks:
            chain = self.chain(chunk.sequence)
            for place in range(chunk.start, chunk.stop):
                self.slots.setdefault(chunk.sequence.blocks[place // size], [None] * size)[place % size] = chain[place]
        for chunk in chunks:
            seen = [
                each for block in chunk.sequence.blocks[: self.pool.needed(chunk.stop)] for each in self.slots[block]
            ]
            assert seen[: chunk.stop] == self.chain(chunk.sequence)[: chunk.stop], "it attends to the wrong tokens"

    def check_limits(self, chunks):
        limits, running = self.scheduler.limits, self.scheduler.running
        assert amounts(chunks)[0] <= limits.step_tokens
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert all(chunk.start < chunk.stop and chunk.sequence in running for chunk in chunks)
        assert len(running) <= limits.max_running
        assert len(self.lengths) <= limits.max_running + limits.max_waiting
        assert len(running) + sum(self.scheduler.waiting.reasons().values()) == len(self.lengths)
        assert sum(self.pool.references) == sum(len(each.blocks) for each in running)
        assert self.pool.count - self.pool.free == len({block for each in running for block in each.blocks})
