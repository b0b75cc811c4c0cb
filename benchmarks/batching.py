"""bentobelt's batcher beside `@bentoml.api(batchable=True)`, with clients that each send one text at a time."""

import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from benchmarks import ceiling, servers
from bentobelt.cli.bench import words

ROUNDS = 5  # after one to warm up
SECONDS = 2
NewBody = Callable[[random.Random], dict[str, Any]]  # arguments for aiohttp's `post`


class Round(NamedTuple):
    answers_per_s: float
    errors: int
    latencies: list[float]


def one_text(chance: random.Random) -> dict[str, Any]:
    """Texts have a median of 33 words, and one in twenty has over 170."""
    return {"json": {"texts": [words(min(250, 1 + int(chance.lognormvariate(3.5, 1))))]}}


async def run_round(url: str, clients: int, body: NewBody) -> Round:
    statuses: Counter[int] = Counter()
    latencies = []
    chance = random.Random(0)
    started = time.perf_counter()

    async def client() -> None:
        while time.perf_counter() - started < SECONDS:
            arguments = body(chance)
            sent = time.perf_counter()
            async with session.post(f"{url}/embed", **arguments) as reply:
                await reply.read()
                statuses[reply.status] += 1
            latencies.append(time.perf_counter() - sent)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client() for _ in range(clients)))
    seconds = time.perf_counter() - started
    return Round(statuses[200] / seconds, statuses.total() - statuses[200], latencies)


def median_rate(rounds: list[Round]) -> float:
    return statistics.median(each.answers_per_s for each in rounds[1:])


def median_p99_ms(rounds: list[Round]) -> float:
    return 1000 * statistics.median(float(np.percentile(each.latencies, 99)) for each in rounds[1:])


def compare(ours: servers.Server, stock: servers.Server, clients: int, body: NewBody = one_text) -> str:
    our_rounds = []
    stock_rounds = []
    for _ in range(1 + ROUNDS):
        our_rounds.append(asyncio.run(run_round(ours.url, clients, body)))
        stock_rounds.append(asyncio.run(run_round(stock.url, clients, body)))
    our_rate = median_rate(our_rounds)
    stock_rate = median_rate(stock_rounds)
    errors = [sum(each.errors for each in rounds) for rounds in (our_rounds, stock_rounds)]
    return (
        f"{our_rate:.0f} requests/s, stock {stock_rate:.0f}, ratio {our_rate / stock_rate:.2f}, "
        f"p99 {median_p99_ms(our_rounds):.0f} ms, stock {median_p99_ms(stock_rounds):.0f}, errors {errors}"
    )


def main() -> None:
    print(ceiling.cpu())
    for model in ("Fake", "MiniLM"):
        with (
            servers.bentoml(f"benchmarks.batched_services:Our{model}") as ours,
            servers.bentoml(f"benchmarks.batched_services:Stock{model}") as stock,
        ):
            for clients in (1, 8, 64):
                print(f"{model}, {clients} clients: {compare(ours, stock, clients)}", flush=True)


if __name__ == "__main__":
    main()
