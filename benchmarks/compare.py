"""bentobelt beside llama.cpp, transformers' continuous batching and stock BentoML, in turn, over several rounds.

python -m benchmarks.compare --llama-server PATH --gguf FILE
"""

import argparse
import asyncio
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from transformers import AutoConfig

from benchmarks import ceiling, servers
from bentobelt import families
from bentobelt.cli import bench
from bentobelt.machine import cores

FIGURES = {
    "solo": "tokens_per_s",
    "chat": "tokens_per_s",
    "burst": "tokens_per_s",
    "prefix": "tokens_per_s",
    "stall": "worst_gap_ms",
    "schema": "seconds",
}
SHARED_PREFIX_TOKENS = 1000  # in each prompt of the prefix workload
WEIGHT_BYTES = 2
# The best that were found for each workload, among slot counts, batch sizes and flash attention on or off.
LLAMA_FLAGS = {
    "solo": "-np 1 -c 4096 -fa off",
    "chat": "-np 16 -c 32768",
    "burst": "-np 64 -c 16384",
    "prefix": "-np 1 -c 4096 -fa off",
    "stall": "-np 8 -c 32768 -b 32 -fa off",
    "schema": "-np 16 -c 32768",
}


@dataclass(frozen=True)
class Contender:
    name: str
    server: AbstractContextManager[servers.Server]  # not yet started
    workloads: list[str]
    seconds: float = 900  # after which each workload is cut short


def contenders(options: argparse.Namespace, round_number: int) -> Iterator[Contender]:
    yield Contender("bentobelt", servers.bentoml(BENTOBELT_MODEL=options.model), options.workloads)
    if "stall" in options.workloads:  # our own way to trade throughput for short gaps
        steady = servers.bentoml(BENTOBELT_MODEL=options.model, BENTOBELT_TARGET_GAP_MS=20)
        yield Contender("bentobelt, target gap 20 ms", steady, ["stall"])
    for workload in options.workloads:
        if options.llama_server:
            yield from llama_contenders(options, workload)
        if workload != "schema" and round_number < options.slow_rounds:
            # A new server each time, as work that is cut runs on.
            for peer, service in (("transformers", "Continuous"), ("stock BentoML", "Stock")):
                server = servers.bentoml(f"benchmarks.peers:{service}", MODEL=options.model)
                yield Contender(peer, server, [workload], options.slow_seconds)


def llama_contenders(options: argparse.Namespace, workload: str) -> Iterator[Contender]:
    command = [options.llama_server, "-m", options.gguf, "-t", str(cores()), *LLAMA_FLAGS[workload].split()]
    yield Contender("llama.cpp", servers.running(command, ready="/health"), [workload])
    if workload == "stall":  # its short gaps come from a small batch, which costs throughput
        default_batch = command[: command.index("-b")]
        yield Contender("llama.cpp, default batch", servers.running(default_batch, ready="/health"), [workload])


def ceilings(model: str, bytes_per_second: float, flops: float) -> dict[str, float]:
    """Tokens/s if solo only read the weights, and the others only did their matrix products, a shared prefix once."""
    config = AutoConfig.from_pretrained(model)
    layer_weights = families.record(config).weight_counts.layers
    head_weights = config.vocab_size * config.hidden_size
    best = {"solo": bytes_per_second / (WEIGHT_BYTES * (layer_weights + head_weights))}
    for workload in ("chat", "burst", "prefix"):
        asks = bench.plans()[workload].asks
        output_tokens = sum(ask.body["max_tokens"] for ask in asks)
        prompt_tokens = sum(len(ask.body["prompt"].split()) for ask in asks)
        if workload == "prefix":
            prompt_tokens -= SHARED_PREFIX_TOKENS * (len(asks) - 1)
        rows = prompt_tokens + output_tokens - len(asks)  # a reply's last token is never fed back
        multiply_adds = layer_weights * rows + head_weights * output_tokens
        best[workload] = output_tokens * flops / (2 * multiply_adds)
    return best


def lead(workload: str, ours: float, theirs: float) -> float:
    """How many times better our figure is."""
    if FIGURES[workload] != "tokens_per_s":
        return theirs / ours
    return ours / theirs if theirs else float("inf")


def summary(workload: str, figures: dict[str, list[float]], best: float | None) -> str:
    ours = statistics.median(figures["bentobelt"])
    cells = []
    for peer, values in figures.items():
        median = statistics.median(values)
        cell = f"{peer} {median:g} ({min(values):g}-{max(values):g})"
        if peer != "bentobelt":
            cell += f" {lead(workload, ours, median):.2f}x"
        cells.append(cell)
    if best is not None:
        cells.append(f"ceiling {best:.0f}, {ours / best:.0%} of it")
    return f"{workload}, {FIGURES[workload]}: {' | '.join(cells)}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.SMOLLM)
    parser.add_argument("--llama-server", help="llama.cpp's server, built for this CPU")
    parser.add_argument("--gguf", help="the model's weights at 16 bits")
    parser.add_argument("--workloads", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow-rounds", type=int, default=3, help="rounds that include transformers and stock BentoML")
    parser.add_argument("--slow-seconds", type=float, default=60, help="after which those two are cut short")
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.gguf):
        parser.error("--llama-server and --gguf go together")
    return options


def main() -> None:
    options = parse_options()
    results: dict[str, dict[str, list[float]]] = {workload: defaultdict(list) for workload in options.workloads}
    bandwidths = []
    flop_rates = []
    for round_number in range(options.rounds):
        bandwidths.append(ceiling.bytes_per_second())
        flop_rates.append(ceiling.flops())
        for contender in contenders(options, round_number):
            with contender.server as server:
                for workload in contender.workloads:
                    row = asyncio.run(bench.measure(server.url, workload, seconds=contender.seconds))
                    print(json.dumps({"server": contender.name, **row}), flush=True)
                    results[workload][contender.name].append(row[FIGURES[workload]] or 0)

    bandwidth = statistics.median(bandwidths)
    flops = statistics.median(flop_rates)
    best = ceilings(options.model, bandwidth, flops)
    print(f"\n{options.model} on {ceiling.cpu()}: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s")
    for workload, figures in results.items():
        print(summary(workload, figures, best.get(workload)))


if __name__ == "__main__":
    main()
