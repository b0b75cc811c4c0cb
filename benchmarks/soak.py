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
import numpy as np

from benchmarks import servers
from bentobelt.cli import bench

MAX_WAITING, MAX_BODY_BYTES = 32, 2**22
USERS, BURST_EVERY, UNREAD_SECONDS = 24, 30, 90
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
BAD = b"{", b"[" * 999, b'{"prompt": ""}', b'{"prompt": [99999999]}', b'{"prompt": "a", "n": 999}'
TOO_LARGE = b" " * (MAX_BODY_BYTES + 1)
JSON = {"Content-Type": "application/json"}
# Its events come to more than the kernel's buffers hold, so the server has to stop generating.
LONG_STREAM = {
    "messages": [{"role": "user", "content": "Tell a story."}],
    "max_tokens": 700,
    "n": 6,
    "seed": 0,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 20,
}

Json = dict[str, Any]


class Refused(Exception):
    """A 429, which is a right answer to a flood."""


class Soak:
    """Each kind of request returns whether it got the right answer."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session
        self.chance = random.Random(0)
        self.outcomes: Counter[str] = Counter()
        self.answers: list[tuple[Json, dict[int, str]]] = []
        self.long_answer: dict[int, str] = {}
        self.vectors: dict[str, list[float]] = {}
        self.shares = {
            self.stream: 25,
            self.whole: 10,
            self.slow: 10,
            self.leave: 15,
            self.bad: 10,
            self.embed: 10,
            self.frame: 12,
            self.large: 8,
        }

    async def learn(self) -> None:
        stem = bench.words(100)
        for seed in range(48):
            prompt = f"{stem * (seed % 2)} {bench.words(self.chance.randint(1, 120))}"
            ask = bench.completion(prompt, self.chance.randint(1, 48))
            body = (bench.extraction(bench.RECORDS[seed % 4]) if seed % 3 == 0 else ask).body | {"seed": seed}
            self.answers.append((body, await self.generate(body, stream=False)))
            (row,) = (await self.post("/v1/embeddings", json.dumps({"input": prompt})))["data"]
            self.vectors[prompt] = row["embedding"]
        self.long_answer = await self.generate(LONG_STREAM, stream=False)

    async def attempt(self, kind: Any, user: str) -> None:
        try:
            async with asyncio.timeout(500):
                outcome = kind.__name__ if await kind(user) else f"WRONG {kind.__name__}"
        except Refused:
            outcome = f"{kind.__name__} refused"
            await asyncio.sleep(1)
        except Exception as error:
            outcome = f"WRONG {kind.__name__}: {error!r}"
        self.outcomes[outcome] += 1

    async def one(self, user: str) -> None:
        await self.attempt(self.chance.choices(list(self.shares), list(self.shares.values()))[0], user)

    async def stream(self, user: str, stream: bool = True, pause: float = 0) -> bool:
        body, expected = self.chance.choice(self.answers)
        body = body | {"user": user, "service_tier": "flex" if self.chance.random() < 0.1 else "auto"}
        return await self.generate(body, stream, pause) == expected

    async def whole(self, user: str) -> bool:
        return await self.stream(user, stream=False)

    async def slow(self, user: str) -> bool:
        return await self.stream(user, pause=0.3)

    async def leave(self, user: str) -> bool:
        try:
            return await asyncio.wait_for(self.stream(user), self.chance.uniform(0, 2))
        except TimeoutError:
            return True

    async def unread(self, user: str) -> bool:
        return await self.generate(LONG_STREAM | {"user": user}, True, unread=UNREAD_SECONDS) == self.long_answer

    async def bad(self, _: str) -> bool:
        data = self.chance.choice([*BAD, TOO_LARGE])
        async with self.session.post("/v1/completions", data=aiohttp.BytesPayload(data), headers=JSON) as reply:
            return reply.status == (413 if data is TOO_LARGE else 400)

    async def embed(self, _: str, padding: int = 0) -> bool:
        texts = self.chance.sample(list(self.vectors), self.chance.choice([1, 1, 2, 12]))
        rows = (await self.post("/v1/embeddings", json.dumps({"input": texts}) + " " * padding))["data"]
        return np.allclose([row["embedding"] for row in rows], [self.vectors[text] for text in texts], atol=1e-5)

    async def large(self, user: str) -> bool:
        return await self.embed(user, padding=MAX_BODY_BYTES - 2**16)

    async def frame(self, _: str) -> bool:
        numbers = self.chance.sample(range(10**9), self.chance.randint(1, 20))
        rows = await self.post("/double", json.dumps({"rows": [{"x": number} for number in numbers]}))
        return rows == [{"x": number, "y": 2 * number} for number in numbers]

    async def post(self, route: str, data: str) -> Any:
        async with self.session.post(route, data=data, headers=JSON) as reply:
            _check(reply)
            return await reply.json()

    async def generate(self, body: Json, stream: bool, pause: float = 0, unread: float = 0) -> dict[int, str]:
        """Each choice's text. `pause` is after each event, and `unread` before the first."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        if not stream:
            return {each["index"]: _text(each) for each in (await self.post(route, json.dumps(body)))["choices"]}
        texts: dict[int, str] = {}
        async with self.session.post(route, json=body | {"stream": True}) as reply:
            _check(reply)
            await asyncio.sleep(unread)
            async for line in reply.content:
                if line.startswith(b"data: [DONE]"):
                    return texts
                if line.startswith(b"data: "):
                    event = json.loads(line[6:])
                    if event.get("error", {}).get("code") == "queue_full":
                        raise Refused
                    (choice,) = event["choices"]
                    texts[choice["index"]] = texts.get(choice["index"], "") + _text(choice)
                    await asyncio.sleep(pause)
        raise RuntimeError("the stream was cut")


def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status == 429 and "Retry-After" in reply.headers:
        raise Refused
    reply.raise_for_status()


def _text(choice: Json) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


async def run(server: servers.Server, seconds: float) -> bool:
    async def user(name: str) -> None:
        while time.monotonic() < end:
            await soak.one(name)

    async def idle_reader() -> None:
        while time.monotonic() < end - UNREAD_SECONDS:
            await soak.attempt(soak.unread, "idle")

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        soak, memory = Soak(session), []
        await soak.learn()
        await soak.attempt(soak.unread, "alone")  # with no flood to turn it away, it is paused and must go on
        end = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(idle_reader())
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
    right = not any(name.startswith("WRONG") for name in soak.outcomes)
    return idle and right and growth < 0.03 and "Traceback" not in server.log


if __name__ == "__main__":
    settings = {
        "MAX_WAITING": MAX_WAITING,
        "MAX_RUNNING": 16,
        "KV_CACHE_TOKENS": 4096,
        "MAX_BODY_BYTES": MAX_BODY_BYTES,
        "EXTRA_MODELS": EMBEDDER,
    }
    variables = {f"BENTOBELT_{name}": value for name, value in settings.items()}
    with servers.bentoml("benchmarks.soak_service:Service", **variables) as started:
        sys.exit(not asyncio.run(run(started, float(sys.argv[1]) if sys.argv[1:] else 600)))
