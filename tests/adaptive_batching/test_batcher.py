import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from adaptive_batching import Batcher, Batching


def test_threads_and_coroutines_land_in_one_batch():
    batches = []

    async def coroutines(batcher):
        return await asyncio.gather(*(batcher.async_run([index]) for index in range(4, 8)))

    def model(rows):
        batches.append((sorted(rows), threading.current_thread().name))
        return [-row for row in rows]

    with Batcher(model, Batching(max_size=8, flush_after_ms=60_000)) as batcher, ThreadPoolExecutor(4) as pool:
        threads = pool.map(batcher.run, [[index] for index in range(4)])
        results = asyncio.run(coroutines(batcher))
        assert [*threads, *results] == [[-index] for index in range(8)]
    assert [rows for rows, _ in batches] == [list(range(8))]
    with pytest.raises(RuntimeError, match="closed"):
        batcher.run([1])


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), KeyboardInterrupt()])
def test_what_would_end_the_callers_thread_or_hang_it_comes_as_an_error(error):
    def function(rows):
        raise error

    with Batcher(function) as batcher, pytest.raises(RuntimeError, match=type(error).__name__):
        asyncio.run(batcher.async_run([1]))
