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
    features: frozenset[str] = frozenset()  # on x86, all that its code may use. So it runs on any CPU that has them

    @property
    def width(self) -> int:
        return 2 * self.lanes

    @property
    def pairs(self) -> bool:
        """Whether it multiplies bfloat16 pairs directly, with vdpbf16ps."""
        return "avx512bf16" in self.features


SSE = frozenset({"sse2", "ssse3", "sse4.1"})
AVX2 = SSE | {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
X86_VARIANTS = (  # the best first
    Isa("avx512-bf16", 16, 12, AVX512 | {"avx512vnni", "avx512bf16"}),
    Isa("avx512-vnni", 16, 12, AVX512 | {"avx512vnni"}),
    Isa("avx512", 16, 12, AVX512),
    Isa("avx2-vnni", 8, 6, AVX2 | {"avxvnni"}),
    Isa("avx2", 8, 6, AVX2),
    Isa("sse", 4, 4, SSE),
)
NEON = Isa("neon", 8, 6)  # a vector is two of its 32 registers
VARIANTS = {isa.name: isa for isa in (*X86_VARIANTS, NEON)}
HOST_FEATURES = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
IS_X86 = binding.get_process_triple().startswith("x86")
CROSS_COMPILING = "BENTOBELT_CROSS_COMPILING"  # a variable. Its process compiles a whole variant, and runs none of it

FLOAT_BYTES = 4
HALF_BYTES = 2
INT_BYTES = 4
CACHE_LINE_BYTES = 64
CACHE_LINE_FLOATS = CACHE_LINE_BYTES // FLOAT_BYTES


def _best_variant() -> str:
    if not IS_X86:
        return NEON.name
    return next((isa.name for isa in X86_VARIANTS if isa.features <= HOST_FEATURES), X86_VARIANTS[-1].name)


def _choose() -> Isa:
    """By the CPU, never by the batch, since variants differ in their last bits. LLVM runs any variant anywhere."""
    name = os.environ.get("BENTOBELT_CPU_VARIANT") or _best_variant()
    if name not in VARIANTS:
        raise StartupError(f"BENTOBELT_CPU_VARIANT must be one of {', '.join(VARIANTS)}, not {name!r}")
    return VARIANTS[name]


def _features(isa: Isa) -> frozenset[str]:
    if not IS_X86:
        return HOST_FEATURES
    return isa.features if os.environ.get(CROSS_COMPILING) else isa.features & HOST_FEATURES


ISA = _choose()
FEATURES = _features(ISA)
HAS_FLOAT16 = "f16c" in FEATURES or not IS_X86
WIDTH = ISA.width  # the tile's columns
TALL = ISA.rows  # its rows, at most


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


# No flag that assumes finite numbers: a NaN has to reach the logits to be noticed.
OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that only other kernels call."""
    return numba.njit(no_cpython_wrapper=True, _nrt=False, **OPTIONS)(function)
