"""Records of what a first start found out about a model, which hold only for the code that found it."""

import functools
import hashlib
from collections.abc import Iterable
from importlib.metadata import version

from bentobelt.machine import sources_digest
from bentobelt.records import Record

DECIDING_SOURCES = ("checkpoints/**/*.py", "kernels/**/*.py", "models/**/*.py", "quantized.py")
DECIDING_LIBRARIES = ("tokenizers", "torch", "transformers")


def record_of(kind: str, facts: Iterable[str | bytes]) -> Record:
    return Record(kind, [_code_digest(), *facts])


@functools.cache
def _code_digest() -> bytes:
    digest = hashlib.sha256(sources_digest(*DECIDING_SOURCES).encode())
    for library in DECIDING_LIBRARIES:
        digest.update(version(library).encode())
    return digest.digest()
