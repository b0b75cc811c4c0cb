"""Packed matrices in the cache, one file for each model, which later starts map into memory.

A file is the matrices' arrays, an index in JSON, the index's length, and a checksum of all that.
"""

import functools
import hashlib
import itertools
import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from bentobelt.errors import brief
from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, ISA
from bentobelt.kernels.cpu.narrow.layout import Counts, Layout
from bentobelt.kernels.cpu.narrow.packing import Plan
from bentobelt.kernels.cpu.weights import CpuPacker, Matrix, Section
from bentobelt.kernels.interface import Packer
from bentobelt.machine import cache_folder, sources_digest
from bentobelt.quantized import Transform

logger = logging.getLogger(__name__)

MAX_BYTES = 64 * 10**9  # of all files but one that is larger by itself; the least recently used make way
SPARE_BYTES = 2 * 10**9  # that are always left free on the disk
MAX_UNUSED_SECONDS = 30 * 24 * 3600
WORD_BYTES = 8
PAGE_WORDS = 512
READ_BYTES = 2**24  # whole pages
CHECKSUM_BYTES = 32
DECIDING_SOURCES = ("quantized.py", "kernels/cpu/**/*.py", "models/**/*.py", "models/*.txt", "checkpoints/**/*.py")
DTYPES = {str(dtype): dtype for dtype in (torch.uint8, torch.int64, torch.float32)}

Json = dict[str, Any]


class Shelf:
    def __init__(self, kept: dict[str, Matrix]) -> None:
        self.matrices = kept
        self.has_new = False

    def get(self, name: str, make: Callable[[], Matrix]) -> Matrix:
        if name not in self.matrices:
            self.matrices[name] = make()
            self.has_new = True
        return self.matrices[name]


@contextmanager
def shelf(key: str, packer: Packer) -> Iterator[Shelf]:
    """What was made is saved at the end. A file that is stale or damaged is as none."""
    assert isinstance(packer, CpuPacker)
    name = hashlib.sha256(f"{key} {packer.dtype} {ISA}".encode()).hexdigest()[:32]
    file = cache_folder() / "weights" / name
    opened = Shelf(_read(file))
    yield opened
    if opened.has_new:
        try:
            _write(file, opened.matrices)
        except OSError as error:
            logger.warning("The packed weights are not cached, so the next start will be slow too: %s", brief(error))


def _read(file: Path) -> dict[str, Matrix]:
    try:
        with file.open("rb") as opened:
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes no read-only memory
    except (OSError, ValueError):  # it is missing, or empty
        return {}
    with suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    checked = memoryview(mapped)[:-CHECKSUM_BYTES]
    if len(checked) % WORD_BYTES or _checksum([checked]) != mapped[-CHECKSUM_BYTES:]:
        return {}
    with suppress(OSError):
        os.utime(file)
    index_bytes = int.from_bytes(checked[-WORD_BYTES:], "little")
    index = json.loads(bytes(checked[-WORD_BYTES - index_bytes : -WORD_BYTES]))
    reader = _Reader(torch.frombuffer(mapped, dtype=torch.uint8))
    return {name: reader.matrix(entry) for name, entry in index.items()}


def _write(file: Path, matrices: dict[str, Matrix]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    size = sum(section.panels.nbytes for matrix in matrices.values() for section in matrix.sections)
    _make_room(file.parent, size)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder, Path(folder, file.name).open("w+b") as opened:
        writer = _Writer(opened)
        index = json.dumps({name: writer.matrix(matrix) for name, matrix in matrices.items()}).encode()
        index += b" " * (-(opened.tell() + len(index)) % WORD_BYTES)
        opened.write(index + len(index).to_bytes(WORD_BYTES, "little"))
        opened.seek(0)
        opened.write(_checksum(iter(functools.partial(opened.read, READ_BYTES), b"")))
        opened.flush()
        os.replace(opened.name, file)  # whoever has the old file mapped keeps it


def _make_room(folder: Path, size: int) -> None:
    """Raises OSError if the disk is too full. No file that is still in use makes way for one that is not written."""
    _delete_unused(folder)
    files = sorted((path for path in folder.iterdir() if path.is_file()), key=os.path.getmtime, reverse=True)
    sizes = {path: path.stat().st_size for path in files}
    if size > MAX_BYTES:
        leaving = [path for path in files if sizes[path] > MAX_BYTES]
    else:
        counted = [path for path in files if sizes[path] <= MAX_BYTES]
        totals = itertools.accumulate(sizes[path] for path in counted)
        leaving = [path for path, total in zip(counted, totals, strict=True) if size + total > MAX_BYTES]
    if shutil.disk_usage(folder).free + sum(sizes[path] for path in leaving) < size + SPARE_BYTES:
        raise OSError(f"the disk of {folder} has no room for {size / 1e9:.1f} GB")
    for path in leaving:
        path.unlink(missing_ok=True)


def _delete_unused(folder: Path) -> None:
    """A folder in there is that of a writer, which may have been killed."""
    for path in folder.iterdir():
        unused_seconds = time.time() - path.stat().st_mtime
        if path.is_dir() and unused_seconds > 3600:
            shutil.rmtree(path, ignore_errors=True)
        elif unused_seconds > MAX_UNUSED_SECONDS:
            path.unlink(missing_ok=True)


def _checksum(pieces: Iterable[bytes | memoryview]) -> bytes:
    """Hashing gigabytes would take longer than the rest of a start, so only the sum of each page's words is hashed."""
    digest = hashlib.sha256(sources_digest(*DECIDING_SOURCES).encode())  # so another release's file does not pass
    for piece in pieces:
        words = np.frombuffer(piece, np.uint64)
        digest.update(np.add.reduceat(words, np.arange(0, len(words), PAGE_WORDS)).tobytes())
    return digest.digest()


class _Writer:
    """Each method writes the arrays of what it is given, and returns its entry for the index."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def matrix(self, matrix: Matrix) -> Json:
        own = dict.fromkeys(section.transform for section in matrix.sections)  # sections go on sharing theirs
        transforms = list(own)
        sections = [self._section(each) | {"transform": transforms.index(each.transform)} for each in matrix.sections]
        return vars(matrix) | {"sections": sections, "transforms": [self._transform(each) for each in transforms]}

    def _section(self, section: Section) -> Json:
        plan = section.plan and [asdict(section.plan.layout), asdict(section.plan.counts)]
        return vars(section) | {"panels": self._array(section.panels), "bias": self._array(section.bias), "plan": plan}

    def _transform(self, transform: Transform | None) -> Json | None:
        if transform is None:
            return None
        return vars(transform) | {"order": self._array(transform.order), "balance": self._array(transform.balance)}

    def _array(self, array: torch.Tensor | None) -> Json | None:
        if array is None:
            return None
        self._file.write(bytes(-self._file.tell() % CACHE_LINE_BYTES))
        start = self._file.tell()
        self._file.write(array.numpy().data)
        return {"start": start, "end": self._file.tell(), "dtype": str(array.dtype), "shape": list(array.shape)}


class _Reader:
    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory

    def matrix(self, entry: Json) -> Matrix:
        transforms = [self._transform(each) for each in entry["transforms"]]
        sections = tuple(self._section(each, transforms[each["transform"]]) for each in entry["sections"])
        return Matrix(sections, entry["inputs"], entry["gate"])

    def _section(self, entry: Json, transform: Transform | None) -> Section:
        plan = None
        if entry["plan"]:
            layout, counts = entry["plan"]
            layout["levels"] = layout["levels"] and tuple(layout["levels"])
            plan = Plan(Layout(**layout), Counts(**counts))
        arrays = {"panels": self._array(entry["panels"]), "bias": self._array(entry["bias"])}
        fields: Json = entry | arrays | {"plan": plan, "transform": transform}
        return Section(**fields)

    def _transform(self, entry: Json | None) -> Transform | None:
        if entry is None:
            return None
        return Transform(self._array(entry["order"]), self._array(entry["balance"]), entry["rotation"])

    def _array(self, entry: Json | None) -> torch.Tensor | None:
        if entry is None:
            return None
        return self._memory[entry["start"] : entry["end"]].view(DTYPES[entry["dtype"]]).view(entry["shape"])
