"""The scheduler against a pretend model, whose cache remembers what each slot was computed from."""

import itertools
import math
import random

from adaptive_batching.tokens.cache.blocks import BlockPool
from adaptive_batching.tokens.cache.manager import CacheManager
from adaptive_batching.tokens.limits import Limits
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.sequence import PENDING, Sequence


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
    def __init__(self, blocks=1024, block_size=16, seed=0, windows=(0,), **limits):
        self.pool = BlockPool(blocks, block_size)
        self.windows = windows
        self.cache = CacheManager(self.pool, windows, Limits(**limits).step_tokens)
        self.scheduler = Scheduler(Limits(**limits), self.cache)
        self.machine = Machine(seed)
        self.random = random.Random(seed)
        self.now = 0.0
        self.step_times = []
        self.forced_share = 0  # of the steps after which a sequence gains several tokens, as from a grammar
        self.draft_share = 0  # of the streams that get drafts, most of whose tokens are right
        self.overlap_share = 0  # of the steps that are still running while the next is planned
        self.lengths = {}  # of the unfinished
        self.finished = []
        self.refused = []
        self._by_id = {}
        self._slots = {}
        self._chains = {}
        self._in_flight = None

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
        """In the order in which the engine does it."""
        plan = self.scheduler.schedule(self.now, shared_seconds)
        if plan.chunks and not self._in_flight and self.draft_share:
            plan = self._with_drafts(plan)
        self._check_limits(plan)
        self._compute(plan)
        running = plan
        if self._in_flight:
            self._commit(*self._in_flight)
            running = self.scheduler.amended(plan)
        if running.chunks:
            gains = {chunk.sequence_id: self._gain(chunk) for chunk in running.chunks if chunk.samples}
            self._in_flight = (running, gains)
            if self.random.random() < self.overlap_share and not any(chunk.drafts for chunk in running.chunks):
                self.scheduler.run_ahead(running)
            else:
                self._commit(running, gains)
        return plan

    def failed_step(self):
        """It spoils every slot that it was to write, and is dropped. Making it must have changed no sequence."""
        before = repr(self.lengths)
        plan = self.scheduler.schedule(self.now)
        assert repr(self.lengths) == before
        self._check_limits(plan)
        owners = {page: block for block, pages in self.pool.pages.items() for page in pages}
        for chunk in plan.chunks:
            for table, position in itertools.product(range(len(self.windows)), range(chunk.start, chunk.stop)):
                page, offset = self._slot(chunk, table, position)
                if offset >= self.pool.filled[owners[page]]:
                    self._slots[page, offset] = "spoiled"
        if self._in_flight:
            self._commit(*self._in_flight)
        if not self.scheduler.shrink(plan):
            self.scheduler.isolate(plan)

    def finish(self):
        while self.lengths:
            was_running = self._in_flight
            assert self.step().chunks or was_running, "sequences wait while nothing runs"
        assert self.pool.free == self.pool.count
        assert not any(self.pool.references)

    def _with_drafts(self, plan):
        drafts = {}
        room = self.scheduler.step_tokens - plan.work.tokens
        for chunk in plan.chunks:
            sequence = self._by_id[chunk.sequence_id]
            if chunk.samples and sequence.generated and self.random.random() < self.draft_share:
                count = min(self.random.randrange(12), room, sequence.max_tokens - sequence.generated - 1)
                last = self._chain(sequence)[len(sequence.tokens) - 1]
                draft = drafts[sequence.id] = []
                for _ in range(self.cache.borrow(sequence, max(0, count))):
                    draft.append((last + (self.random.random() < 0.2)) % 1000)
                    last = hash((last, draft[-1]))
                room -= len(draft)
        return self.scheduler.with_drafts(plan, drafts)

    def _gain(self, chunk):
        sequence = self._by_id[chunk.sequence_id]
        room = self.lengths[sequence] - sequence.generated
        last = self._chain(sequence)[chunk.stop - 1]
        tokens = [last % 1000]
        for draft in chunk.drafts[: room - 1]:
            if draft != tokens[-1]:
                break
            last = hash((last, draft))
            tokens.append(last % 1000)
        if not chunk.drafts and self.random.random() < self.forced_share:
            tokens += [7] * self.random.randrange(room)
        return tokens

    def _commit(self, plan, gains):
        self._in_flight = None
        self.step_times.append(self.machine.seconds(plan))
        self.now += self.step_times[-1]
        gains = {each: tokens for each, tokens in gains.items() if self._by_id[each] in self.lengths}
        self.scheduler.commit(plan, gains, self.step_times[-1])
        for sequence in map(self._by_id.get, gains):
            if sequence.generated >= self.lengths[sequence]:
                self.scheduler.finish(sequence)
                self.finished.append(sequence)
                del self.lengths[sequence]

    def _chain(self, sequence, drafts=()):
        """For each position, a number that stands for its keys and values, and depends on all before it."""
        chain = self._chains.setdefault(sequence, [])
        while len(chain) < len(sequence.tokens):
            token = sequence.tokens[len(chain)]
            token = self._in_flight[1][sequence.id][0] if token == PENDING else token
            chain.append(hash((chain[-1] if chain else sum(sequence.salt), token)))
        return chain + list(itertools.accumulate(drafts, lambda *pair: hash(pair), initial=chain[-1]))[1:]

    def _slot(self, chunk, table, position):
        size = self.pool.block_size
        window = self.windows[table]
        first_seen = max(0, chunk.start - window + 1) if window else 0
        return chunk.tables[table][position // size - first_seen // size], position % size

    def _compute(self, plan):
        chains = [self._chain(self._by_id[chunk.sequence_id], chunk.drafts) for chunk in plan.chunks]
        for table, window in enumerate(self.windows):
            for chunk, chain in zip(plan.chunks, chains, strict=True):
                assert list(chunk.tokens) == self._by_id[chunk.sequence_id].tokens[chunk.start : chunk.stop]
                for position in range(chunk.start, chunk.stop + len(chunk.drafts)):
                    self._slots[self._slot(chunk, table, position)] = (table, chain[position])
            for chunk, chain in zip(plan.chunks, chains, strict=True):
                seen = range(max(0, chunk.start - window + 1) if window else 0, chunk.stop + len(chunk.drafts))
                found = [self._slots[self._slot(chunk, table, position)] for position in seen]
                assert found == [(table, chain[position]) for position in seen], "it attends to the wrong tokens"

    def _check_limits(self, plan):
        limits = self.scheduler.limits
        running = self.scheduler.running
        tables = [table.pinned + table.blocks for each in running for table in self.cache.allocations[each].tables]
        assert plan.work.tokens <= limits.step_tokens
        assert len({chunk.sequence_id for chunk in plan.chunks}) == len(plan.chunks)
        assert all(chunk.tokens and self._by_id[chunk.sequence_id] in running for chunk in plan.chunks)
        assert len(running) <= limits.max_running
        assert len(self.lengths) <= limits.max_running + limits.max_waiting
        assert len(running) + self.scheduler.waiting.reasons().total() == len(self.lengths)
        assert sum(self.pool.references) == sum(map(len, tables))
        in_use = [page for block in set(itertools.chain(*tables)) for page in self.pool.pages[block]]
        assert self.pool.count - self.pool.free == len(set(in_use)) == len(in_use)


def streaming(count, **limits):
    """With this many streams running, after one prompt to learn costs from."""
    simulation = Simulation(**limits)
    simulation.add(300, 2)
    simulation.finish()
    for _ in range(count):
        simulation.add(16, 400)
        simulation.step()
    return simulation
