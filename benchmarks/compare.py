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
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks import ceiling, servers
from bentobelt.cli import bench
from bentobelt.machine import cores
from bentobelt.models import tuned

FIGURES = dict.fromkeys(("solo", "chat", "burst", "prefix"), "tokens_per_s") | {
    "stall": "worst_gap_ms",
    "schema": "seconds",
}
# The best that were found for each workload, among slot counts, batch sizes and flash attention on or off.
LLAMA_FLAGS = {
    "solo": "-np 1 -c 4096 -fa off",
    "chat": "-np 16 -c 32768",
    "burst": "-np 64 -c 16384",
    "prefix": "-np 1 -c 4096 -fa off",
    "stall": "-np 8 -c 32768 -b 32 -fa off",
    "schema": "-np 16 -c 32768",
}


def contenders(
    options: argparse.Namespace, number: int
) -> Iterator[tuple[str, AbstractContextManager[servers.Server], list[str], float]]:
    """A name, a server, its workloads, and the seconds after which each is cut short."""
    yield "bentobelt", servers.bentoml(BENTOBELT_MODEL=options.model), options.workloads, 900
    if "stall" in options.workloads:  # our own way to trade throughput for short gaps
        steady = servers.bentoml(BENTOBELT_MODEL=options.model, BENTOBELT_TARGET_GAP_MS=20)
        yield "bentobelt, target gap 20 ms", steady, ["stall"], 900
    for name in options.workloads:
        if options.llama_server:
            command = [options.llama_server, "-m", options.gguf, "-t", str(cores()), *LLAMA_FLAGS[name].split()]
            yield "llama.cpp", servers.running(command, ready="/health"), [name], 900
            if name == "stall":  # its short gaps come from a small batch, which costs throughput
                yield (
                    "llama.cpp, default batch",
                    servers.running(command[: command.index("-b")], ready="/health"),
                    [name],
                    900,
                )
        if name != "schema" and number < options.slow_rounds:  # a new server each time, as work that is cut runs on
            for peer, service in (("transformers", "Continuous"), ("stock BentoML", "Stock")):
                yield (
                    peer,
                    servers.bentoml(f"benchmarks.peers:{service}", MODEL=options.model),
                    [name],
                    options.slow_seconds,
                )


def ceilings(model: str, bytes_per_second: float, flops: float) -> dict[str, float]:
    """Tokens/s if solo only read the weights, and the others only did their matrix products, a shared prefix once."""
    config = AutoConfig.from_pretrained(model)
    head = config.vocab_size * config.hidden_size
    body = tuned.sizes(config)[0] - head * (1 if config.tie_word_embeddings else 2)
    best = {"solo": bytes_per_second / (2 * (body + head))}
    for name in ("chat", "burst", "prefix"):
        asks = bench.plans()[name][1]
        out = sum(ask.body["max_tokens"] for ask in asks)
        read = sum(len(ask.body["prompt"].split()) for ask in asks) - (
            1000 * (len(asks) - 1) if name == "prefix" else 0
        )
        best[name] = out * flops / (2 * (body * (read + out - len(asks)) + head * out))
    return best


def draw(medians: dict[str, dict[str, float]], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in medians if FIGURES[name] == "tokens_per_s"]
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), sharey=True, squeeze=False)[0], names, strict=True):
        colours = ["#2563eb" if peer == "bentobelt" else "#a8a29e" for peer in medians[name]]
        axes.bar_label(
            axes.barh(list(medians[name])[::-1], list(medians[name].values())[::-1], color=colours[::-1]),
            fmt="%.0f",
            padding=3,
        )
        axes.set(title=name, xticks=[], xlim=(0, 1.25 * max(medians[name].values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=servers.SMOLLM)
    parser.add_argument("--llama-server", help="llama.cpp's server, built for this CPU")
    parser.add_argument("--gguf", help="the model's weights at 16 bits")
    parser.add_argument("--workloads", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow-rounds", type=int, default=3, help="rounds that include transformers and stock BentoML")
    parser.add_argument("--slow-seconds", type=float, default=60, help="after which those two are cut short")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.gguf):
        parser.error("--llama-server and --gguf go together")

    runs: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in options.workloads}
    machine = []
    for number in range(options.rounds):
        machine.append((ceiling.bytes_per_second(), ceiling.flops()))
        for peer, starting, names, seconds in contenders(options, number):
            with starting as server:
                for name in names:
                    row = asyncio.run(bench.measure(server.url, name, seconds=seconds))
                    print(json.dumps({"server": peer, **row}), flush=True)
                    runs[name][peer].append(row[FIGURES[name]] or 0)

    bandwidth, flops = map(statistics.median, zip(*machine, strict=True))
    best = ceilings(options.model, bandwidth, flops)
    medians = {
        name: {peer: statistics.median(values) for peer, values in peers.items()} for name, peers in runs.items()
    }
    print(f"\n{options.model} on {ceiling.cpu()}: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s")
    for name, peers in runs.items():
        ours, cells = medians[name]["bentobelt"], []
        for peer, values in peers.items():
            theirs = medians[name][peer]
            lead = (ours / theirs if theirs else float("inf")) if name in best else theirs / ours
            cells.append(
                f"{peer} {theirs:g} ({min(values):g}-{max(values):g})" + f" {lead:.2f}x" * (peer != "bentobelt")
            )
        cells += [f"ceiling {best[name]:.0f}, {ours / best[name]:.0%} of it"] if name in best else []
        print(f"{name}, {FIGURES[name]}: {' | '.join(cells)}")
    if options.chart:
        draw(medians, f"Output tokens/s: {options.model.rpartition('/')[2]} on {ceiling.cpu()}", options.chart)


if __name__ == "__main__":
    main()
