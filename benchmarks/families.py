"""GGUF files of any family, beside the fastest of some builds of llama.cpp, in turn, with speculation off.

python -m benchmarks.families FILE [FILE ...] --peer PATH [--peer "PATH -rtr"] [--workloads one agents]
"""

import argparse
import json
import shlex
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks import ceiling, servers
from benchmarks.quantized import tokens_per_second
from bentobelt.cli import bench
from bentobelt.errors import BentobeltError
from bentobelt.machine import cores

OURS = "bentobelt"
LLAMA_FLAGS = ["-np", "16", "-c", "32768"]  # in any tokenizer, every prompt fits a slot, and so none is cut


def contenders(file: str, peers: list[str]) -> Iterator[tuple[str, AbstractContextManager[servers.Server]]]:
    yield OURS, servers.bentoml(BENTOBELT_MODEL=file, BENTOBELT_SPECULATION="off")
    for peer in peers:
        program, *flags = shlex.split(peer)
        command = [str(Path(program).resolve()), *flags, "-m", str(Path(file).resolve()), "-t", str(cores())]
        with tempfile.TemporaryDirectory() as folder:  # some builds write files where they run
            yield peer, servers.running([*command, *LLAMA_FLAGS], ready="/health", cwd=Path(folder))


def race(file: str, options: argparse.Namespace) -> None:
    rates: dict[str, dict[str, list[float]]] = {workload: defaultdict(list) for workload in options.workloads}
    for _ in range(options.rounds):
        for name, contender in contenders(file, options.peer):
            row: dict[str, object] = {"server": name}
            try:
                with contender as server:
                    for workload, by_server in rates.items():
                        row[workload] = own = tokens_per_second(server.url, workload)
                        by_server[name].append(own)
                    row["megabytes"] = server.memory() // 10**6
            except (RuntimeError, BentobeltError) as error:
                if name == OURS:
                    raise
                row["failed"] = str(error)[-100:]
            print(json.dumps(row), flush=True)
    print(f"{file}, tokens/s:")
    for workload, by_server in rates.items():
        medians = {name: statistics.median(values) for name, values in by_server.items() if values}
        ours = medians.pop(OURS)
        best = max(medians, key=medians.__getitem__, default=None)
        lead = f", {ours / medians[best]:.2f} times the {medians[best]:.1f} of {best}" if best else ""
        print(f"  {workload}: {ours:.1f}{lead}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--peer", action="append", default=[], help="a llama-server built for this CPU, with any flags")
    parser.add_argument("--workloads", nargs="+", default=bench.LARGE_MODEL_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{ceiling.cpu()}: {ceiling.bytes_per_second() / 1e9:.1f} GB/s")
    for file in options.files:
        race(file, options)


if __name__ == "__main__":
    main()
