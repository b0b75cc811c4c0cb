"""What bentobelt costs beside the model: time outside the forward pass, grammars, and idling."""

import asyncio
import statistics
import sys

import psutil

from benchmarks import ceiling, servers
from bentobelt.cli import bench
from bentobelt.cli.client import connect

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


def share_outside_forward(server: servers.Server, streams: int) -> float:
    before = server.engine()["forward_seconds"]
    seconds = load(server, streams, [bench.completion(bench.words(16), 96) for _ in range(streams)])
    forward_seconds = server.engine()["forward_seconds"] - before
    return 1 - forward_seconds / seconds


def record_asks() -> list[bench.Ask]:
    return bench.plans()["schema"].asks


def endless_asks() -> list[bench.Ask]:
    return [bench.Ask(bench.extraction({"text": ENDLESS}).body | {"max_tokens": 48}) for _ in range(16)]


def main(model: str = servers.SMOLLM) -> None:
    print(f"{model} on {ceiling.cpu()}")
    with servers.bentoml(BENTOBELT_MODEL=model) as server:
        print(f"outside the forward pass at 64 streams: {share_outside_forward(server, 64):.1%}")

        for name, make_asks in (("the schema workload", record_asks), ("no forced tokens", endless_asks)):
            ratio = statistics.median(grammar_ratio(server, make_asks()) for _ in range(3))
            print(f"tokens/s with schemas over without, {name}: {ratio:.0%}")

        worker = psutil.Process(server.process.pid).children()[-1]
        print(f"CPU use when idle: {worker.cpu_percent(3):.1f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])
