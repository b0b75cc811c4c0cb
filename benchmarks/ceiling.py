"""What this machine can do at best: its memory bandwidth and its FLOP/s, each the best of several tries."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from llvmlite import binding

from bentobelt.kernels.cpu import tile
from bentobelt.kernels.cpu.backend import fastest, weight_kind
from bentobelt.kernels.cpu.isa import ISA, TALL, WIDTH
from bentobelt.machine import cores

DEPTH, REPEATS = 128, 200_000


def cpu() -> str:
    return f"{cores()} cores of {binding.get_host_cpu_name()} ({ISA.name})"


@numba.njit(nogil=True, fastmath=True)
def _read(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] + b[i] + c[i] + d[i]
    return total


@numba.njit(nogil=True)
def _multiply(kind: int, zeros: int, out: int) -> None:
    for _ in range(REPEATS):
        tile.multiply(kind, TALL, (zeros, DEPTH * 4), (zeros, DEPTH, zeros, 0, DEPTH, 0), (out, WIDTH * 4, 0))


def _least_seconds(work: Callable[[int], object]) -> float:
    times = []
    with ThreadPoolExecutor(cores()) as pool:
        for _ in range(12):
            started = time.perf_counter()
            list(pool.map(work, range(cores())))
            times.append(time.perf_counter() - started)
    return min(times)


def bytes_per_second() -> float:
    """Every core reads four streams, far larger than the caches."""
    memory = np.ones((cores(), 4, 2**26 // cores()), np.float32)
    return memory.nbytes / _least_seconds(lambda core: _read(*memory[core]))


def flops() -> float:
    """Every core runs multiply-adds on operands in its L1 cache, in the kind that it does fastest."""
    kind = weight_kind(fastest(torch.bfloat16))
    memory = np.zeros((cores(), 2, 2**14), np.float32)
    aligned = [[each.ctypes.data + -each.ctypes.data % 64 for each in own] for own in memory]
    seconds = _least_seconds(lambda core: _multiply(kind, *aligned[core]))
    return cores() * REPEATS * 2 * TALL * WIDTH * DEPTH * (2 if kind in (tile.PAIRS, tile.SCALED) else 1) / seconds


if __name__ == "__main__":
    print(f"{cpu()}: {bytes_per_second() / 1e9:.1f} GB/s, {flops() / 1e9:.0f} GFLOP/s")
