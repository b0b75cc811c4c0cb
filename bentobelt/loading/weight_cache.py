"""A model's packed matrices in the disk cache, which later starts map into memory. It is only for a CPU."""

import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from bentobelt.disk_cache import CacheEntry
from bentobelt.errors import brief

logger = logging.getLogger(__name__)

MAX_BYTES = 64 * 10**9  # of all files but one that is larger by itself; the least recently used make way
SPARE_BYTES = 2 * 10**9  # that are always left free on the disk
MAX_UNUSED_SECONDS = 30 * 24 * 3600


@contextmanager
def cached_matrices(entry: CacheEntry) -> Iterator[dict[str, Any]]:
    """By name. Those that are added are saved at the end."""
    matrices = entry.read() or {}
    kept = len(matrices)
    with suppress(OSError):
        os.utime(entry.file, ns=(time.time_ns(), entry.file.stat().st_mtime_ns))
    yield matrices
    if len(matrices) == kept:
        return
    try:
        entry.file.parent.mkdir(parents=True, exist_ok=True)
        entry.file.unlink(missing_ok=True)
        _make_room(entry.file.parent, sum(matrix.nbytes for matrix in matrices.values()))
        entry.write(matrices, {torch.Tensor: lambda tensor: (_as_tensor, (tensor.numpy(),))})
    except OSError as error:
        logger.warning("The packed weights are not cached, so the next start will be slow too: %s", brief(error))


def _as_tensor(array: Any) -> torch.Tensor:
    """Unlike torch's own, it can be pickled."""
    return torch.from_numpy(array)


def _make_room(folder: Path, size: int) -> None:
    """Raises OSError if the disk is too full. No file that is still in use makes way for one that is not written."""
    _delete_unused(folder)
    files = sorted((path for path in folder.iterdir() if path.is_file()), key=os.path.getatime, reverse=True)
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
        status = path.stat()
        unused_seconds = time.time() - max(status.st_atime, status.st_mtime)
        if path.is_dir() and unused_seconds > 3600:
            shutil.rmtree(path, ignore_errors=True)
        elif unused_seconds > MAX_UNUSED_SECONDS:
            path.unlink(missing_ok=True)
