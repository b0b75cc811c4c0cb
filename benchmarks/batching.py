"""bentobelt's batcher beside `@bentoml.api(batchable=True)`, with clients that each send one text at a time."""

import asyncio
import random
import statistics
import time
from collections import Counter

import aiohttp

from benchmarks import ceiling, servers
from bentobelt.cli.bench import words

ROUNDS, SECONDS = 5, 2


async def rate(url: str, clients: int, seconds: float) -> tuple[float, int]:
    """Answers a second, and errors. Texts have a median of 33 words, and one in twenty has over 170."""
    statuses: Counter[int] = Counter()
    chance, started = random.Random(0), time.perf_counter()

    async def client() -> None:
        while time.perf_counter() - started < seconds:
            text = words(min(250, 1 + int(chance.lognormvariate(3.5, 1))))
            async with session.post(f"{url}/embed", json={"texts": [text]}) as reply:
                await reply.read()
                statuses[reply.status] += 1

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client() for _ in range(clients)))
    return statuses[200] / (time.perf_counter() - started), statuses.total() - statuses[200]


def main() -> None:
    print(ceiling.cpu())
    for model in ("Fake", "MiniLM"):
        ours, stock = (servers.bentoml(f"benchmarks.batched_services:{side}{model}") for side in ("Our", "Stock"))
        with ours as first, stock as second:
            for clients in (1, 8, 64):
                runs = [
                    [asyncio.run(rate(each.url, clients, seconds)) for each in (first, second)]
                    for seconds in [2] + [SECONDS] * ROUNDS
                ]
                rates = [statistics.median(run[side][0] for run in runs[1:]) for side in (0, 1)]
                errors = [sum(run[side][1] for run in runs) for side in (0, 1)]
                print(
                    f"{model}, {clients} clients: {rates[0]:.0f} requests/s, stock {rates[1]:.0f}, "
                    f"ratio {rates[0] / rates[1]:.2f}, errors {errors}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
