"""Memory straight from the operating system."""

import mmap
from contextlib import suppress

import torch

from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, round_up

ARENA_BYTES = 64 << 20
MAP_NORESERVE = 0x4000  # Linux's. Without it, a mapping that is larger than the memory is refused


def pages(size: int, huge: bool = False) -> torch.Tensor:
    """Zeroed, aligned bytes that take memory only once they are touched."""
    mapped = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    if huge:
        with suppress(AttributeError, OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapped, dtype=torch.uint8)


class Arena:
    """Lays weights end to end in huge pages, in the order that they are read."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        if size > len(self._free):
            self._free = pages(max(size, ARENA_BYTES), huge=True)
        piece = self._free[:size]
        self._free = self._free[round_up(size, CACHE_LINE_BYTES) :]
        return piece
