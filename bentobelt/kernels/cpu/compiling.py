"""Compiling the function through which Python calls the kernels, and keeping it in the cache.

Another process compiles it, and every start loads it from the cache. The process that compiles would run each inner
kernel as it was optimized alone, whose last bits differ. It would also keep the compiler's memory.
"""

import hashlib
import logging
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding

from bentobelt.kernels.cpu.cache import checked_folder
from bentobelt.kernels.cpu.isa import FEATURES, ISA, OPTIONS
from bentobelt.machine import cache_folder, child_environment, sources_digest

logger = logging.getLogger(__name__)

SOURCES = ("kernels/cpu/*.py", "kernels/adapters.py")
PROGRAM = f"import pickle, sys, {__name__} as compiling; compiling.through_cache(*pickle.load(sys.stdin.buffer))"


class CacheLocator:
    """Tells Numba where its cache is. Its own locators go by a file's path and time, which each new Bento changes."""

    def __init__(self, file: str) -> None:
        self._py_file = file

    @classmethod
    def from_function(cls, _: object, file: str) -> "CacheLocator":
        return cls(file)

    def get_cache_path(self) -> str:
        return str(_folder())

    def ensure_cache_path(self) -> None:
        """`checked_folder` has made it."""

    def get_source_stamp(self) -> str:
        return _folder().name

    def get_disambiguator(self) -> str:
        return "entry"


def entry(function: Callable[..., Any], signature: str) -> Any:
    """The function, compiled with everything that it calls."""
    folder = _folder()
    try:
        with checked_folder(folder):
            if not any(folder.iterdir()):
                logger.info("Compiling the kernels for this CPU, which is done once")
                _compile_apart(function, signature)
            return through_cache(function, signature)
    except OSError:  # the folder cannot be written to, or the disk is full
        return numba.njit(signature, **OPTIONS)(function)


def through_cache(function: Callable[..., Any], signature: str) -> Any:
    config: Any = numba.config
    previous_locators = config.CACHE_LOCATOR_CLASSES
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    try:
        return numba.njit(signature, cache=True, **OPTIONS)(function)
    finally:
        config.CACHE_LOCATOR_CLASSES = previous_locators


def _compile_apart(function: Callable[..., Any], signature: str) -> None:
    """If that fails, this process finds the cache empty, and meets the cause itself."""
    subprocess.run(
        [sys.executable, "-P", "-c", PROGRAM],
        input=pickle.dumps((function, signature)),
        capture_output=True,
        env=child_environment(),
    )


def _folder() -> Path:
    tools = f"{sys.implementation.cache_tag} {numba.__version__}"
    facts = f"{tools} {binding.get_host_cpu_name()} {sorted(FEATURES)} {sources_digest(*SOURCES)}"
    return cache_folder() / "kernels" / f"{ISA.name}-{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
