"""The shape of the register tile for this CPU, and how kernels are compiled for it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import binding

from bentobelt.errors import StartupError


@dataclass(frozen=True)
class Isa:
    """A tile is `rows` by two vectors of `lanes` sums, which must fit in the registers beside three more vectors."""

    name: str
    lanes: int
    rows: int
    pairs: bool = False  # multiply bfloat16 pairs directly, with vdpbf16ps

    @property
    def width(self) -> int:
        return 2 * self.lanes


VARIANTS = {
    isa.name: isa
    for isa in (
        Isa("avx512-bf16", 16, 12, pairs=True),
        Isa("avx512", 16, 12),
        Isa("avx2", 8, 6),
        Isa("neon", 8, 6),  # a vector is two of its 32 registers
        Isa("sse", 4, 4),
    )
}
FEATURES = {name for name, present in binding.get_host_cpu_features().items() if present}
IS_X86 = binding.get_process_triple().startswith("x86")
HAS_FLOAT16 = "f16c" in FEATURES or not IS_X86

FLOAT_BYTES = 4
HALF_BYTES = 2
INT_BYTES = 4
CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // FLOAT_BYTES


def _best_variant() -> str:
    if not IS_X86:
        return "neon"
    if "avx512bf16" in FEATURES:
        return "avx512-bf16"
    if "avx512f" in FEATURES:
        return "avx512"
    if "avx" in FEATURES:
        return "avx2"
    return "sse"


def _choose() -> Isa:
    """By the CPU, never by the batch, since variants differ in their last bits. LLVM runs any variant anywhere."""
    name = os.environ.get("BENTOBELT_CPU_VARIANT") or _best_variant()
    if name not in VARIANTS:
        raise StartupError(f"BENTOBELT_CPU_VARIANT must be one of {', '.join(VARIANTS)}, not {name!r}")
    return VARIANTS[name]


ISA = _choose()
WIDTH = ISA.width  # the tile's columns
TALL = ISA.rows  # its rows, at most


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


# No flag that assumes finite numbers: a NaN has to reach the logits to be noticed.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, _nrt=False, **OPTIONS)(function)
