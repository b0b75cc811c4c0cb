"""A large model at 4 and 8 bits, beside llama.cpp on its own files, in turn, over several rounds.

python -m benchmarks.quantized --llama-server PATH --q4-k-m FILE --q4-0 FILE --q8-0 FILE
"""

import argparse
import asyncio
import json
import statistics
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import ceiling, servers
from bentobelt.cli import bench
from bentobelt.machine import cores

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_FLAGS = ["-np", "16", "-c", "20480"]
RIVALS = {  # each of ours is set against the best of these
    "bentobelt, Q4_K_M": ["llama.cpp, Q4_K_M", "llama.cpp, Q4_0"],
    "bentobelt, int4": ["llama.cpp, Q4_K_M", "llama.cpp, Q4_0"],
    "bentobelt, int8": ["llama.cpp, Q8_0"],
}
TITLES = {"one": "1 user", "four": "4 users", "sixteen": "16 users", "read": "Reading a prompt"}

Results = dict[str, dict[str, list[float]]]  # by workload and server, a figure for each round


def contenders(options: argparse.Namespace) -> dict[str, AbstractContextManager[servers.Server]]:
    """Not yet started."""

    def ours(model: str, dtype: str = "auto") -> AbstractContextManager[servers.Server]:
        return servers.bentoml(BENTOBELT_MODEL=model, BENTOBELT_DTYPE=dtype)

    def llama(file: str) -> AbstractContextManager[servers.Server]:
        return servers.running([options.llama_server, "-m", file, "-t", str(cores()), *LLAMA_FLAGS], ready="/health")

    return {
        "bentobelt, int4": ours(options.model, "int4"),
        "llama.cpp, Q4_0": llama(options.q4_0),
        "bentobelt, Q4_K_M": ours(options.q4_k_m),
        "llama.cpp, Q4_K_M": llama(options.q4_k_m),
        "bentobelt, int8": ours(options.model, "int8"),
        "llama.cpp, Q8_0": llama(options.q8_0),
    }


def tokens_per_second(url: str, workload: str) -> float:
    """For `read`, those of the prompt."""
    row = asyncio.run(bench.measure(url, workload))
    return float(bench.READ_TOKENS / row["seconds"] if workload == "read" else row["tokens_per_s"])


def bandwidth_share(url: str, file: str) -> float:
    """A step for one user reads the whole file, if the embedding is also the head."""
    step_seconds = asyncio.run(bench.measure(url, "one"))["median_gap_ms"] / 1000
    return float(Path(file).stat().st_size / step_seconds / ceiling.bytes_per_second())


def summary(figures: dict[str, list[float]]) -> str:
    medians = {name: statistics.median(values) for name, values in figures.items()}
    lines = []
    for name, values in figures.items():
        line = f"  {name}: {medians[name]:.1f} ({min(values):.1f}-{max(values):.1f})"
        if name in RIVALS:
            line += f", {medians[name] / max(medians[rival] for rival in RIVALS[name]):.2f} times llama.cpp's"
        lines.append(line)
    return "\n".join(lines)


def draw(results: Results, title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.8), layout="constrained")
    charts = figure.subplots(1, len(results), sharey=True)
    for axes, (workload, figures) in zip(charts, results.items(), strict=True):
        names = list(reversed(figures))  # bars are drawn from the bottom up
        medians = [statistics.median(figures[name]) for name in names]
        bars = axes.barh(names, medians, color=["#2563eb" if name in RIVALS else "#a8a29e" for name in names])
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(title=TITLES[workload], xticks=[], xlim=(0, 1.25 * max(medians)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(file, dpi=110)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--llama-server", required=True, help="llama.cpp's server, built for this CPU")
    for flag in ("--q4-k-m", "--q4-0", "--q8-0"):
        parser.add_argument(flag, required=True, help="the model as llama-quantize writes it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    results: Results = {workload: defaultdict(list) for workload in bench.LARGE_MODEL_WORKLOADS}
    for _ in range(options.rounds):
        for name, contender in contenders(options).items():
            with contender as server:
                rates = {workload: tokens_per_second(server.url, workload) for workload in results}
                print(json.dumps({"server": name, **rates, "megabytes": server.memory() // 10**6}), flush=True)
                if name == "bentobelt, Q4_K_M":
                    print(f"  one user's share of the bandwidth: {bandwidth_share(server.url, options.q4_k_m):.0%}")
            for workload, rate in rates.items():
                results[workload][name].append(rate)

    print(f"\n{options.model} on {ceiling.cpu()}: {ceiling.bytes_per_second() / 1e9:.1f} GB/s")
    for workload, figures in results.items():
        print(f"{workload}, tokens/s:\n{summary(figures)}")
    if options.chart:
        draw(results, f"Tokens/s: {options.model.rpartition('/')[2]} on {ceiling.cpu()}", options.chart)


if __name__ == "__main__":
    main()
