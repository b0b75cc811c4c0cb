"""Mixed, rude traffic for ten minutes, or for the seconds given. Exits 1 if anything is amiss.

Every request is seeded, and its answer alone is known. So one wrong token, or another's, shows.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from typing import Any

import aiohttp

from benchmarks import servers
from bentobelt.cli import bench

MAX_WAITING, USERS, BURST_EVERY = 32, 24, 30
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
BAD = b"{", b"[" * 999, b'{"prompt": ""}', b'{"prompt": [99999999]}', b'{"prompt": "a", "n": 999}', b" " * 2**21

Json = dict[str, Any]


class Soak:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session, self.chance = session, random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.known: list[tuple[Json, str]] = []

    async def learn(self) -> None:
        stem = bench.words(100)
        for seed in range(48):
            prompt = f"{stem * (seed % 2)} {bench.words(self.chance.randint(1, 120))}"
            ask = (
                bench.extraction(bench.RECORDS[seed % 4])
                if seed % 3 == 0
                else bench.completion(prompt, self.chance.randint(1, 48))
            )
            body = ask.body | {"seed": seed}
            self.known.append((body, (await self.generate(body, stream=False))[1]))

    async def generate(self, body: Json, stream: bool, pause: float = 0) -> tuple[int, str]:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with self.session.post(route, json=body | {"stream": stream}) as reply:
            if reply.status != 200:
                return reply.status if "Retry-After" in reply.headers else 500, (await reply.json())["error"]["message"]
            if not stream:
                choice = (await reply.json())["choices"][0]
                return 200, choice["text"] if "text" in choice else choice["message"]["content"]
            text = ""
            async for line in reply.content:
                if line.startswith(b"data: [DONE]"):
                    return 200, text
                if line.startswith(b"data: "):
                    choice = json.loads(line[6:])["choices"][0]
                    text += choice.get("text") or choice.get("delta", {}).get("content", "")
                    await asyncio.sleep(pause)
            return 500, "the stream was cut"

    async def one(self, user: str) -> None:
        kind = self.chance.choices(["stream", "whole", "slow", "leave", "bad", "embed"], [35, 15, 10, 20, 10, 10])[0]
        body, expected = self.chance.choice(self.known)
        if kind in ("bad", "embed"):
            route, data = (
                ("/v1/completions", self.chance.choice(BAD))
                if kind == "bad"
                else ("/v1/embeddings", json.dumps({"input": expected or "a"}))
            )
            async with self.session.post(route, data=data, headers={"Content-Type": "application/json"}) as reply:
                right = reply.status in ((400, 413) if kind == "bad" else (200, 429))
                self.outcomes[f"{kind} {reply.status}" if right else f"WRONG {kind} {reply.status}"] += 1
            return
        body = body | {"user": user, "service_tier": "flex" if self.chance.random() < 0.1 else "auto"}
        try:
            async with asyncio.timeout(self.chance.uniform(0, 2) if kind == "leave" else 500):
                status, text = await self.generate(body, stream=kind != "whole", pause=0.3 * (kind == "slow"))
        except TimeoutError:
            self.outcomes["left" if kind == "leave" else "WRONG no answer"] += 1
            return
        self.outcomes[
            {200: "answered", 429: "refused"}[status]
            if (status, text) == (200, expected) or status == 429
            else f"WRONG {status} {text}"
        ] += 1
        await asyncio.sleep(status == 429)


async def run(server: servers.Server, seconds: float) -> bool:
    async def user(name: str) -> None:
        while time.monotonic() < end:
            await soak.one(name)

    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=aiohttp.ClientTimeout()
    ) as session:
        soak, memory = Soak(session), []
        await soak.learn()
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            for number in range(USERS):
                tasks.create_task(user(f"user{number}"))
            while time.monotonic() < end - 1:
                for _ in range(10 * MAX_WAITING):
                    tasks.create_task(soak.one("flood"))
                await asyncio.sleep(min(BURST_EVERY, end - time.monotonic()))
                memory.append(round(server.memory() / 1e6))
    await asyncio.sleep(3)
    engine, third = server.engine(), max(1, len(memory) // 3)
    growth = statistics.mean(memory[-third:]) / statistics.mean(memory[third : 2 * third] or memory) - 1
    print(f"{dict(soak.outcomes)}\n{engine}\nMB: {memory}, from the second third to the last {growth:+.1%}")
    idle = not (engine["running"] or engine["cache_use"] or any(engine["waiting"].values()))
    return (
        idle
        and growth < 0.03
        and "Traceback" not in server.log
        and not any(name.startswith("WRONG") for name in soak.outcomes)
    )


if __name__ == "__main__":
    settings = {
        "MAX_WAITING": MAX_WAITING,
        "MAX_RUNNING": 16,
        "KV_CACHE_TOKENS": 2048,
        "MAX_BODY_BYTES": 2**20,
        "EXTRA_MODELS": EMBEDDER,
    }
    with servers.bentoml(**{f"BENTOBELT_{name}": value for name, value in settings.items()}) as started:
        sys.exit(not asyncio.run(run(started, float(sys.argv[1]) if sys.argv[1:] else 600)))
