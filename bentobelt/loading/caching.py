"""Entries in the disk cache for what a first start finds out about a model. They hold only for the code that did."""

import functools
from collections.abc import Iterable
from importlib.metadata import version

from bentobelt.disk_cache import CacheEntry, sources_digest

DECIDING_PACKAGES = ("checkpoints", "families", "graph", "hf", "kernels", "loading")
DECIDING_LIBRARIES = ("tokenizers", "torch", "transformers")


def cache_entry(kind: str, facts: Iterable[str | bytes]) -> CacheEntry:
    return CacheEntry(kind, [code_stamp(), *facts])


@functools.cache
def code_stamp() -> str:
    sources = [f"{package}/**/*.py" for package in DECIDING_PACKAGES]
    return " ".join([sources_digest(*sources, "loading/sample.txt", "quantized.py"), *map(version, DECIDING_LIBRARIES)])
