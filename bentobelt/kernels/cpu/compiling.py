"""Compiling the function through which Python calls the kernels, and keeping it in the cache.

Another process compiles it, and every start loads it from the cache. The process that compiles would run each inner
kernel as it was optimized alone, whose last bits differ. It would also keep the compiler's memory.
"""

import logging
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from bentobelt.disk_cache import CacheEntry, files_in, sources_digest
from bentobelt.kernels.cpu.isa import FEATURES, ISA, OPTIONS
from bentobelt.machine import child_environment

logger = logging.getLogger(__name__)

SOURCES = ("kernels/cpu/*.py", "kernels/adapters.py", "kernels/batch.py", "quantized.py")
PROGRAM = f"import pickle, sys, {__name__} as compiling; compiling.through_folder(*pickle.load(sys.stdin.buffer))"


class CacheLocator:
    """Tells Numba where its files are. Its own locators go by a file's path and time, which each new Bento changes."""

    folder: Path

    def __init__(self, file: str) -> None:
        self._py_file = file

    @classmethod
    def from_function(cls, _: object, file: str) -> "CacheLocator":
        return cls(file)

    def get_cache_path(self) -> str:
        return str(self.folder)

    def ensure_cache_path(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def get_source_stamp(self) -> str:
        return sources_digest(*SOURCES)

    def get_disambiguator(self) -> str:
        return "entry"


def entry(function: Callable[..., Any], signature: str) -> Any:
    """The function, compiled with everything that it calls."""
    config: Any = numba.config
    target = f"{config.CPU_NAME or binding.get_host_cpu_name()} {config.CPU_FEATURES} {sorted(FEATURES)}"
    tools = f"{sys.implementation.cache_tag} {numba.__version__} {target}"
    cached = CacheEntry("kernels", [function.__name__, tools, ISA.name, sources_digest(*SOURCES)])
    try:
        return through_folder(function, signature, cached.folder(partial(_compile_apart, function, signature)))
    except OSError:  # no folder can be written to
        return numba.njit(signature, **OPTIONS)(function)


def through_folder(function: Callable[..., Any], signature: str, folder: Path) -> Any:
    config: Any = numba.config
    previous_locators = config.CACHE_LOCATOR_CLASSES
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    CacheLocator.folder = folder
    try:
        return numba.njit(signature, cache=True, **OPTIONS)(function)
    finally:
        config.CACHE_LOCATOR_CLASSES = previous_locators


def _compile_apart(function: Callable[..., Any], signature: str) -> dict[str, bytes]:
    """Numba's files. If that fails there are none, and this process meets the cause itself."""
    logger.info("Compiling the kernels for this CPU, which is done once")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-P", "-c", PROGRAM],
            input=pickle.dumps((function, signature, Path(folder))),
            capture_output=True,
            env=child_environment(),
        )
        return files_in(Path(folder))
