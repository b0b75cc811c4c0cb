"""The scheduler against a pretend model, whose cache remembers what each slot was computed from."""

import math
import random

from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.limits import Limits
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.sequence import Sequence


class Machine:
    """Takes time as a CPU does, which is not how the cost model has it: it can only approximate this.

    Products wait on memory until there are enough rows, and come in tiles of 6. Attention reads whole blocks for
    runs of 12 rows, and slows once a context has left the cache. Logits cost extra, and every step is noisy.
    """

    def __init__(self, seed):
        self.slowdown = 1.0
        self._noise = random.Random(seed)

    def seconds(self, plan):
        rows = plan.work.tokens
        products = max(0.012, 0.0075 * math.ceil(rows / 6))
        logits = 0.0003 * sum(chunk.logit_count for chunk in plan.chunks)
        attention = 0
        for chunk in plan.chunks:
            for start in range(chunk.start, chunk.stop, 12):
                stop = min(start + 12, chunk.stop)
                attention += (stop - start + 1) * math.ceil(stop / 16) * (6e-6 if stop < 1024 else 9e-6)
        return (products + attention + logits) * self.slowdown * self._noise.uniform(0.95, 1.05)


class Simulation:
    def __init__(self, blocks=1024, block_size=16, seed=0, **limits):
        self.pool = BlockPool(blocks, block_size)
        self.scheduler = Scheduler(Limits(**limits), self.pool)
        self.machine = Machine(seed)
        self.random = random.Random(seed)
        self.now = 0.0
        self.step_times = []
        self.forced_share = 0  # of the steps after which a sequence gains several tokens, as from a grammar
        self.lengths = {}  # of the unfinished
        self.finished = []
        self.refused = []
        self._by_id = {}
        self._slots = {}
        self._chains = {}

    def add(self, prompt, length, max_tokens=None, **fields):
        """`prompt` is tokens, or how many. The pretend model stops after `length` more."""
        tokens = [self.random.randrange(1000) for _ in range(prompt)] if isinstance(prompt, int) else list(prompt)
        sequence = Sequence(tokens, len(tokens), max_tokens or length, **fields)
        self.lengths[sequence] = length
        self._by_id[sequence.id] = sequence
        if refused := self.scheduler.add(sequence, self.now):
            self.cancel(refused)
            self.refused.append(refused)
        return sequence

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]

    def step(self, shared_seconds=0):
        plan = self.scheduler.schedule(self.now, shared_seconds)
        self._check_limits(plan)
        if plan.chunks:
            self._compute(plan)
            self.step_times.append(self.machine.seconds(plan))
            self.now += self.step_times[-1]
            sampled = [self._by_id[chunk.sequence_id] for chunk in plan.chunks if chunk.samples]
            self.scheduler.commit(plan, {each.id: self._next_tokens(each) for each in sampled}, self.step_times[-1])
            for sequence in sampled:
                if sequence.generated >= self.lengths[sequence]:
                    self.scheduler.finish(sequence)
                    self.finished.append(sequence)
                    del self.lengths[sequence]
        return plan

    def failed_step(self):
        """It spoils every slot that it was to write, and is dropped. Making it must have changed no sequence."""
        before = repr(self.lengths)
        plan = self.scheduler.schedule(self.now)
        assert repr(self.lengths) == before
        self._check_limits(plan)
        for chunk in plan.chunks:
            for position in range(chunk.start, chunk.stop):
                if position % self.pool.block_size >= self.pool.filled[chunk.blocks[position // self.pool.block_size]]:
                    self._store(chunk, position, "spoiled")
        if not self.scheduler.shrink(plan):
            self.scheduler.isolate(plan)

    def finish(self):
        while self.lengths:
            assert self.step().chunks, "sequences wait while nothing runs"
        assert self.pool.free == self.pool.count
        assert not any(self.pool.references)

    def _next_tokens(self, sequence):
        tokens = [self._chain(sequence)[-1] % 1000]
        if self.random.random() < self.forced_share:
            tokens += [7] * self.random.randrange(self.lengths[sequence] - sequence.generated)
        return tokens

    def _chain(self, sequence):
        """For each position, a number that stands for its keys and values, and depends on all before it."""
        chain = self._chains.setdefault(sequence, [])
        while len(chain) < len(sequence.tokens):
            chain.append(hash((chain[-1] if chain else sum(sequence.salt), sequence.tokens[len(chain)])))
        return chain

    def _store(self, chunk, position, value):
        index, offset = divmod(position, self.pool.block_size)
        self._slots.setdefault(chunk.blocks[index], [None] * self.pool.block_size)[offset] = value

    def _compute(self, plan):
        for chunk in plan.chunks:
            sequence = self._by_id[chunk.sequence_id]
            assert list(chunk.tokens) == sequence.tokens[chunk.start : chunk.stop]
            chain = self._chain(sequence)
            for position in range(chunk.start, chunk.stop):
                self._store(chunk, position, chain[position])
        for chunk in plan.chunks:
            seen = [each for block in chunk.blocks[: self.pool.blocks_for(chunk.stop)] for each in self._slots[block]]
            expected = self._chain(self._by_id[chunk.sequence_id])
            assert seen[: chunk.stop] == expected[: chunk.stop], "it attends to the wrong tokens"

    def _check_limits(self, plan):
        limits = self.scheduler.limits
        running = self.scheduler.running
        tables = [self.pool.tables[sequence].blocks for sequence in running]
        assert plan.work.tokens <= limits.step_tokens
        assert len({chunk.sequence_id for chunk in plan.chunks}) == len(plan.chunks)
        assert all(chunk.tokens and self._by_id[chunk.sequence_id] in running for chunk in plan.chunks)
        assert len(running) <= limits.max_running
        assert len(self.lengths) <= limits.max_running + limits.max_waiting
        assert len(running) + self.scheduler.waiting.reasons().total() == len(self.lengths)
        assert sum(self.pool.references) == sum(map(len, tables))
        assert self.pool.count - self.pool.free == len({block for table in tables for block in table})


def streaming(count, **limits):
    """With this many streams running, after one prompt to learn costs from."""
    simulation = Simulation(**limits)
    simulation.add(300, 2)
    simulation.finish()
    for _ in range(count):
        simulation.add(16, 400)
        simulation.step()
    return simulation
