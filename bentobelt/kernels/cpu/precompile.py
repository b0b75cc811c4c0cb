"""Compiling the kernels for every CPU that a container may be started on. An image's build runs this module."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bentobelt.kernels.cpu import isa, thread_pool, tile
from bentobelt.machine import child_environment

AT_ONCE = 2  # variants. Each takes three processes, and about a gigabyte


def compile_variant() -> None:
    """This process's. The tiles of quantized weights depend on the model, so its first start compiles them."""
    thread_pool.compiled()
    for kind in tile.KINDS:
        tile.address_for(kind)


def compile_all() -> None:
    """An Arm CPU has no variants, and its code is of use only to CPUs like this one."""

    def compile_apart(variant: isa.Isa) -> None:
        environment = child_environment() | {"BENTOBELT_CPU_VARIANT": variant.name, isa.CROSS_COMPILING: "1"}
        subprocess.run([sys.executable, "-m", __spec__.name], env=environment, check=True)
        print(f"Compiled the kernels for {variant.name}", flush=True)

    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(compile_apart, isa.X86_VARIANTS if isa.IS_X86 else [isa.NEON]))


if __name__ == "__main__":
    compile_variant() if os.environ.get(isa.CROSS_COMPILING) else compile_all()
