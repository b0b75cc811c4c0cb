"""How long a model takes to start, and how much memory it needs beside its weights and KV cache.

python -m benchmarks.start [MODEL [DTYPE]]
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import ceiling, servers
from benchmarks.overheads import load
from bentobelt.cli import bench

ROUNDS = 5
KV_CACHE_TOKENS = 2048  # few enough that the workloads fill them
IMPORTS = [sys.executable, "-c", "import torch, numba, bentoml, os; os._exit(0)"]


class Start(NamedTuple):
    seconds: float  # to the first token
    peak_bytes: int
    loaded_bytes: int | None  # after some work


def start(model: str, dtype: str, cache: str, work: bool) -> Start:
    command = [str(Path(sys.executable).with_name("bentobelt")), "serve", model, "--dtype", dtype]
    started = time.perf_counter()
    with servers.running(command, XDG_CACHE_HOME=cache, BENTOBELT_KV_CACHE_TOKENS=KV_CACHE_TOKENS) as server:
        load(server, 1, [bench.completion("Hello", 1)])
        seconds = time.perf_counter() - started
        peak_bytes = server.memory() + _bytes_given_back(server)
        if not work:
            return Start(seconds, peak_bytes, None)
        for workload in ("sixteen", "read"):
            asyncio.run(bench.measure(server.url, workload))
        return Start(seconds, peak_bytes, server.memory())


def _bytes_given_back(server: servers.Server) -> int:
    """By how much its processes were once larger than they are."""
    total = 0
    for process in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(OSError):
            status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            total += 1024 * (int(status["VmHWM"].split()[0]) - int(status["VmRSS"].split()[0]))
    return total


def import_seconds() -> float:
    started = time.perf_counter()
    subprocess.run(IMPORTS, check=True)
    return time.perf_counter() - started


def main(model: str = servers.SMOLLM, dtype: str = "auto") -> None:
    print(f"{model} in {dtype} on {ceiling.cpu()}")
    with tempfile.TemporaryDirectory() as cache:
        hub_cache = Path.home() / ".cache/huggingface"
        Path(cache, "huggingface").symlink_to(hub_cache)
        first = start(model, dtype, cache, work=True)
        weight_bytes = sum(file.stat().st_size for file in Path(cache).glob("bentobelt/weights/*"))
        imports = []
        later = []
        for index in range(ROUNDS):
            imports.append(import_seconds())
            later.append(start(model, dtype, cache, work=index == 0))

    seconds = statistics.median(each.seconds for each in later)
    print(f"packed weights: {weight_bytes / 1e6:.0f} MB")
    print(f"first start: {first.seconds:.1f} s")
    print(f"second start: {seconds:.1f} s, {seconds / statistics.median(imports):.2f} times the three imports")
    for name, each in (("first", first), ("second", later[0])):
        assert each.loaded_bytes
        print(
            f"memory beyond the weights, {name} start: {(each.peak_bytes - weight_bytes) / 1e6:.0f} MB while loading, "
            f"{(each.loaded_bytes - weight_bytes) / 1e6:.0f} MB with {KV_CACHE_TOKENS} tokens in the KV cache"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
