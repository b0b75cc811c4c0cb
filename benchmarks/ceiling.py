"""What this machine can do at best: its memory bandwidth and its FLOP/s, each the best of several tries."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from llvmlite import binding

from bentobelt.kernels.cpu import tile
from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, FLOAT_BYTES, ISA, TALL, WIDTH, round_up
from bentobelt.kernels.cpu.tile import Input, Output, Panel
from bentobelt.kernels.cpu.weights import PAIRED_KINDS, fastest, weight_kind
from bentobelt.machine import cores

DEPTH = 128
REPEATS = 200_000
TRIES = 12


def cpu() -> str:
    return f"{cores()} cores of {binding.get_host_cpu_name()} ({ISA.name})"


@numba.njit(nogil=True, fastmath=True)
def _read(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] + b[i] + c[i] + d[i]
    return total


@numba.njit(nogil=True)
def _multiply(address: int, kind: int, zeros: int, out: int) -> None:
    x = Input(zeros, DEPTH * FLOAT_BYTES)
    panel = Panel(zeros, DEPTH, table=zeros, piece_stride=0, piece_depth=DEPTH, ahead=0)
    output = Output(out, WIDTH * FLOAT_BYTES, add=0)
    for _ in range(REPEATS):
        tile.multiply(address, kind, TALL, x, panel, output)


def _best_seconds(work: Callable[[int], object]) -> float:
    times = []
    with ThreadPoolExecutor(cores()) as pool:
        for _ in range(TRIES):
            started = time.perf_counter()
            list(pool.map(work, range(cores())))
            times.append(time.perf_counter() - started)
    return min(times)


def bytes_per_second() -> float:
    """Every core reads four streams, far larger than the caches."""
    memory = np.ones((cores(), 4, 2**26 // cores()), np.float32)
    return memory.nbytes / _best_seconds(lambda core: _read(*memory[core]))


def flops() -> float:
    """Every core runs multiply-adds on operands in its L1 cache, in the kind that it does fastest."""
    kind = weight_kind(fastest(torch.bfloat16))
    address = tile.address_for(kind)
    memory = np.zeros((cores(), 2, 2**14), np.float32)

    def work(core: int) -> None:
        zeros, out = (round_up(each.ctypes.data, CACHE_LINE_BYTES) for each in memory[core])
        _multiply(address, kind, zeros, out)

    weights_per_entry = 2 if kind in PAIRED_KINDS else 1
    multiply_adds = cores() * REPEATS * TALL * WIDTH * DEPTH * weights_per_entry
    return 2 * multiply_adds / _best_seconds(work)


if __name__ == "__main__":
    print(f"{cpu()}: {bytes_per_second() / 1e9:.1f} GB/s, {flops() / 1e9:.0f} GFLOP/s")
