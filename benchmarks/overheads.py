"""What bentobelt costs beside the model: time to start, memory, time outside the forward pass, and grammars."""

import asyncio
import statistics
import sys
import time

import psutil
from transformers import AutoConfig

from benchmarks import ceiling, servers
from bentobelt.cli import bench
from bentobelt.cli.client import connect
from bentobelt.models import tuned

# Its strings never end within the token limit, so every token is sampled under a mask, and none is forced.
ENDLESS = {"type": "array", "items": {"type": "string", "minLength": 4000}, "minItems": 1}


def load(server: servers.Server, users: int, asks: list[bench.Ask]) -> float:
    async def run() -> float:
        async with connect(server.url, None) as client:
            return await bench.load(client, await client.first_model(), users, asks, 900)

    return asyncio.run(run())


def grammar_ratio(server: servers.Server, asks: list[bench.Ask]) -> float:
    """Tokens/s with these requests' schemas, over that of like requests with no schema and the same lengths."""
    with_schemas = load(server, 16, asks)
    plain = []
    for ask in asks:
        length = {"max_tokens": ask.usage["completion_tokens"], "ignore_eos": True, "response_format": None}
        plain.append(bench.Ask(bench.extraction({}).body | length))
    return load(server, 16, plain) / with_schemas


def main(model: str = servers.SMOLLM) -> None:
    weights, per_token = (2 * count for count in tuned.sizes(AutoConfig.from_pretrained(model)))
    print(f"{model} on {ceiling.cpu()}")
    with servers.bentoml(BENTOBELT_MODEL=model):
        pass  # fills the caches
    started, cache_tokens = time.perf_counter(), 8192
    with servers.bentoml(BENTOBELT_MODEL=model, BENTOBELT_KV_CACHE_TOKENS=cache_tokens) as server:
        load(server, 1, [bench.completion("Hello", 1)])
        print(f"second start, to the first token: {time.perf_counter() - started:.1f} s")

        before = server.engine()["forward_seconds"]
        seconds = load(server, 64, [bench.completion(bench.words(16), 96) for _ in range(64)])
        print(
            f"outside the forward pass at 64 streams: {1 - (server.engine()['forward_seconds'] - before) / seconds:.1%}"
        )

        records = [[bench.extraction(bench.RECORDS[index % 4]) for index in range(48)] for _ in range(3)]
        endless = [
            [bench.Ask(bench.extraction({"text": ENDLESS}).body | {"max_tokens": 48}) for _ in range(16)]
            for _ in range(3)
        ]
        for name, rounds in (("the schema workload", records), ("no forced tokens", endless)):
            ratio = statistics.median(grammar_ratio(server, each) for each in rounds)
            print(f"tokens/s with schemas over without, {name}: {ratio:.0%}")

        beyond = server.memory() - weights - cache_tokens * per_token
        print(f"memory beyond the weights and a full KV cache: {beyond / 1e6:.0f} MB")
        worker = psutil.Process(server.process.pid).children()[-1]
        print(f"CPU use when idle: {worker.cpu_percent(3):.1f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])
