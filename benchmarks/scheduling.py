"""The time to schedule a step, by the length of the queue and the number of callers in it."""

import itertools
import random
import statistics
import time

from adaptive_batching.tokens.cache.blocks import BlockPool
from adaptive_batching.tokens.cache.manager import CacheManager
from adaptive_batching.tokens.limits import Limits
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.sequence import Caller, Sequence
from benchmarks import ceiling


def microseconds(waiting: int, callers: int, blocks: int) -> float:
    scheduler = Scheduler(Limits(max_waiting=4096), CacheManager(BlockPool(blocks, 16), windows=(0,), chunk=512))
    chance = random.Random(0)
    times = []
    for _ in range(1500):
        while len(scheduler.waiting) < waiting:
            prompt = chance.choices(range(50000), k=chance.randint(32, 224))
            max_tokens = chance.randint(32, 128)
            caller = Caller(user=str(chance.randrange(callers)))
            scheduler.add(Sequence(prompt, len(prompt), max_tokens, caller=caller), now=0)
        started = time.perf_counter()
        plan = scheduler.schedule(now=0)
        scheduler.commit(plan, {chunk.sequence_id: [0] for chunk in plan.chunks if chunk.samples}, seconds=0.1)
        times.append(time.perf_counter() - started)
        for sequence in list(scheduler.running):
            if sequence.generated == sequence.max_tokens:
                scheduler.finish(sequence)
    return 1e6 * statistics.median(times)


if __name__ == "__main__":
    print(ceiling.cpu())
    for callers, (held_by, blocks) in itertools.product((1, 10**6), {"slots": 8192, "cache": 512}.items()):
        short, long = (min(microseconds(waiting, callers, blocks) for _ in range(2)) for waiting in (256, 2560))
        who = "one caller" if callers == 1 else "a caller each"
        print(
            f"{who}, held by {held_by}: {short:.0f} µs for 256 waiting, {long:.0f} for 2,560, ratio {long / short:.2f}"
        )
