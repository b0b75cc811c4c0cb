"""Twenty swaps and twenty unloadings under load: python -m benchmarks.swaps [MAX_MEMORY]. Exits 1 if anything is amiss.

The two versions are SmolLM2-135M at 16 bits and at 8. Every request is seeded, and must get the whole answer of one of
them. With a MAX_MEMORY such as 600MB they do not fit together, and have to change places.

It makes two passes, which tells a leak from what a process takes once.
"""

import asyncio
import itertools
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.adapters import write_adapters
from bentobelt.cli import bench
from bentobelt.cli.client import Client, connect

CYCLES = 20
USERS = 6
DTYPES = ("int8", "auto")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_GROWTH = 0.02  # in the second pass


class Traffic:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.outcomes: Counter[str] = Counter()
        self.longest_wait = 0.0
        self.answers: dict[int, set[str]] = defaultdict(set)
        self.bodies = [
            bench.completion(bench.words(24), 16).body | {"model": model, "seed": seed}
            for seed, model in enumerate(["chat", "adapter0"] * (USERS // 2))
        ]

    async def change(self, action: str, name: str, **fields: Any) -> None:
        reply = await self.client.post(f"/admin/{action}", {"name": name, **fields})
        if reply.status != 200:
            raise RuntimeError(reply.body)

    async def answer(self, user: int) -> str:
        return "".join([delta.text async for delta in self.client.stream("/v1/completions", self.bodies[user])])

    async def chat(self, user: int) -> bool:
        return await self.answer(user) in self.answers[user]

    async def embed(self, _: int) -> bool:
        reply = await self.client.post("/v1/embeddings", {"input": bench.words(20)})
        await asyncio.sleep(0.2)
        return reply.status == 200

    async def keep_asking(self, kind: Any, user: int, until: asyncio.Event) -> None:
        while not until.is_set():
            started = time.monotonic()
            try:
                self.outcomes[kind.__name__ if await kind(user) else f"WRONG {kind.__name__}"] += 1
            except Exception as error:
                self.outcomes[f"WRONG {error!r}"] += 1
            self.longest_wait = max(self.longest_wait, time.monotonic() - started)

    async def under_load(self, cycles: int) -> None:
        done = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.keep_asking(self.embed, 0, done))
            for user in range(USERS):
                tasks.create_task(self.keep_asking(self.chat, user, done))
            for dtype in itertools.islice(itertools.cycle(DTYPES), cycles):
                await self.change("replace", "chat", dtype=dtype)
            for _ in range(cycles):
                for name in ("chat", "embedder"):
                    await self.change("unload", name)
                    await self.change("load", name)
            done.set()


async def at_rest(server: servers.Server, traffic: Traffic) -> tuple[int, int]:
    """Megabytes with nothing loaded, and with both models loaded afresh and asked once."""
    for name in ("chat", "embedder"):
        await traffic.change("unload", name)
    while any(model["memory_bytes"] for model in server.get("/status/models")["models"]):
        await asyncio.sleep(0.5)
    await asyncio.sleep(3)
    empty = server.memory()
    await traffic.chat(1)
    await traffic.embed(0)
    return round(empty / 1e6), round(server.memory() / 1e6)


async def run(server: servers.Server) -> bool:
    async with connect(server.url, "admin") as client:
        traffic = Traffic(client)
        for dtype in DTYPES:
            await traffic.change("replace", "chat", dtype=dtype)
            for user in range(USERS):
                traffic.answers[user].add(await traffic.answer(user))
        await traffic.under_load(cycles=2)  # whatever is imported or compiled once, is by now
        first = await at_rest(server, traffic)
        await traffic.under_load(CYCLES)
        before = await at_rest(server, traffic)
        await traffic.under_load(CYCLES)
        after = await at_rest(server, traffic)
    print(f"{dict(traffic.outcomes)}, the longest in {traffic.longest_wait:.1f} s")
    print(f"MB unloaded and loaded: {first} at first, {before} after one pass, {after} after two")
    is_flat = all(late <= (1 + MAX_GROWTH) * early for early, late in zip(before, after, strict=True))
    return is_flat and not any(name.startswith("WRONG") for name in traffic.outcomes) and "Traceback" not in server.log


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "NAME": "chat",
            "ADAPTERS": json.dumps(write_adapters(servers.SMOLLM, Path(folder), count=1)),
            "EXTRA_MODELS": json.dumps([{"model": EMBEDDER, "name": "embedder"}]),
            "KV_CACHE_TOKENS": 4096,
            "ADMIN_KEY": "admin",
            "MAX_MEMORY": "".join(sys.argv[1:]),
        }
        with servers.bentoml(**{f"BENTOBELT_{name}": value for name, value in settings.items()}) as started:
            sys.exit(not asyncio.run(run(started)))
