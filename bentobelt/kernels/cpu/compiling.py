"""Compiling the function through which Python calls the kernels.

Numba optimizes each kernel together with all that it calls, and so the innermost many times. Here it only writes their
IR, which is optimized once, as a whole. Another process does that, since it would keep the compiler's memory.
"""

import ctypes
import gc
import logging
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from llvmlite import binding
from numba import types

from bentobelt.errors import StartupError
from bentobelt.kernels.cpu import native
from bentobelt.kernels.cpu.calls import call
from bentobelt.kernels.cpu.isa import kernel
from bentobelt.machine import child_environment

logger = logging.getLogger(__name__)

PROGRAM = f"import pickle, sys, {__name__} as m; sys.stdout.buffer.write(m.machine_code(pickle.load(sys.stdin.buffer)))"
SYMBOL = "entry"


class Entry:
    """A function of int64s that returns nothing, compiled with all that it calls. It runs without the GIL."""

    def __init__(self, function: Callable[..., None], library: native.Library) -> None:
        self.address = library.address(SYMBOL)
        # Numba's functions first take the places for a result and for an exception. No kernel raises one.
        self._places = [ctypes.pointer(ctypes.c_void_p()) for _ in range(2)]
        arguments = [ctypes.c_void_p] * len(self._places) + [ctypes.c_int64] * function.__code__.co_argcount
        self._call = ctypes.CFUNCTYPE(None, *arguments)(self.address)

    def __call__(self, *arguments: int) -> None:
        self._call(*self._places, *arguments)


@kernel
def call_entry(address: int, spare: int, arguments: Any) -> None:
    """From another that is compiled apart. The word at `spare` is overwritten."""
    call(address, (spare, spare, arguments))


def entries(*functions: Callable[..., None]) -> list[Entry]:
    """They are compiled side by side."""
    first = threading.Lock()

    def compiled(function: Callable[..., None]) -> bytes:
        if first.acquire(blocking=False):
            logger.info("Compiling the kernels for this CPU, which is done once")
        return _compile_apart(function)

    with ThreadPoolExecutor() as threads:
        libraries = threads.map(lambda each: native.cached(each.__name__, partial(compiled, each)), functions)
        return list(map(Entry, functions, libraries))


def machine_code(function: Callable[..., None]) -> bytes:
    gc.disable()  # this process ends soon
    signature = (types.int64,) * function.__code__.co_argcount
    compiled: Any = kernel(function)
    compiled.compile(signature)
    module = binding.parse_assembly(compiled.inspect_llvm(signature))
    module.get_function(compiled.overloads[signature].fndesc.mangled_name).name = SYMBOL
    for each in module.functions:
        if not each.is_declaration and each.name != SYMBOL:
            each.linkage = "internal"
    machine = native.target_machine()
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = True
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return bytes(machine.emit_object(module))


def _compile_apart(function: Callable[..., None]) -> bytes:
    done = subprocess.run(
        [sys.executable, "-P", "-c", PROGRAM],
        input=pickle.dumps(function),
        capture_output=True,
        env=child_environment() | {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0"},
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip() or f"the compiler ended with {done.returncode}"
        raise StartupError(f"the kernels cannot be compiled for this CPU: {cause}")
    return done.stdout
