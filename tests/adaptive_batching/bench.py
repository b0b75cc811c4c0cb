"""A batch queue driven by hand."""

import math

from adaptive_batching import Batching
from adaptive_batching.calls import Batch, BatchQueue


class Bench:
    """A queue on a clock of its own, with a model that takes 20 ms and 1 ms a row."""

    def __init__(self, function=lambda rows, **_: rows, max_waiting=1000, **batching):
        self.now, self.function, self.batches = 0.0, function, []
        self.queue = BatchQueue("Model.embed", Batching(**batching), max_waiting, lambda: self.now)

    def submit(self, rows, **options):
        return self.queue.submit(rows, options)

    def run(self, batch):
        self.batches.append(batch.inputs())
        self.now += 0.020 + 0.001 * batch.size
        try:
            self.queue.finish(batch, self.function(batch.inputs(), **batch.options))
        except Exception as error:
            self.queue.fail(batch, error)

    def drain(self):
        while (taken := self.queue.take()) != math.inf:
            if isinstance(taken, Batch):
                self.run(taken)
            else:
                self.now += taken + 1e-9

    def closed_loop(self, clients, rounds):
        """Each client calls again a moment after its answer. Returns the latencies."""
        due, futures, latencies = [self.now + 0.0005 * each for each in range(clients)], {}, []
        while len(latencies) < rounds * clients:
            while due and due[0] <= self.now:
                futures[self.submit([0])] = due.pop(0)
            taken = self.queue.take()
            if not isinstance(taken, Batch):
                self.now = min([self.now + taken + 1e-9, *due[:1]])
                continue
            while due and due[0] <= self.now + 0.020:
                futures[self.submit([0])] = due.pop(0)
            self.run(taken)
            for order, future in enumerate([each for each in futures if each.done()], 1):
                latencies.append(self.now - futures.pop(future))
                due.append(self.now + 0.0005 * order)
            due.sort()
        self.drain()
        return latencies
