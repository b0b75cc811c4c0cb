"""What one start works out and later ones reuse: compiled kernels, packed weights, tokenizers and smaller facts.

An entry is one file: the value's arrays, its pickle, a trailer, and a digest of those two. It is named after the facts
that it follows from, so it is never stale. One that is damaged is as none, so all can be deleted at any time.

The arrays may be gigabytes, and a start should not wait to read them. So once a file is safely on the disk, it is given
a modification time in the past, which its trailer repeats. Only if that has changed are the arrays checked.
"""

import atexit
import fcntl
import functools
import hashlib
import io
import mmap
import os
import pickle
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

Value = TypeVar("Value")

ALIGNMENT = 64  # bytes, of each array
WORD_BYTES = 8
PAGE_WORDS = 512
DIGEST_BYTES = 32
TRAILER = struct.Struct("<QQ32s")  # the arrays' length, the modification time, and the arrays' checksum
CLOCK_TICK_SECONDS = 2  # of the coarsest file system
PIECE_BYTES = 1024 * PAGE_WORDS * WORD_BYTES


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bentobelt"


@functools.cache
def sources_digest(*patterns: str) -> str:
    """Of the package's files that match. As one of an entry's facts, it keeps other code's entries apart."""
    files = [file for pattern in patterns for file in sorted(Path(__file__).parent.glob(pattern))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class CacheEntry:
    def __init__(self, kind: str, facts: Iterable[str | bytes], stamp: str = "") -> None:
        """An entry with another `stamp` counts as missing, and is overwritten. That suits large ones."""
        self._stamp = stamp.encode()
        digest = hashlib.sha256()
        for fact in facts:
            digest.update(hashlib.sha256(os.fsencode(fact)).digest())
        self.file = cache_folder() / kind / f"{digest.hexdigest()[:32]}.pickle"

    def read(self) -> Any:
        """None if it is missing or damaged. Its arrays are mapped into memory, so processes share them."""
        try:
            with self.file.open("rb") as file:
                mapped = _map(file)
                modified = os.fstat(file.fileno()).st_mtime
            content = memoryview(mapped)[:-DIGEST_BYTES]
            length, written, checksum = TRAILER.unpack(content[-TRAILER.size :])
        except (OSError, ValueError, struct.error):  # it is missing, or too short
            return None
        if self._digest(content[length:]) != mapped[-DIGEST_BYTES:]:
            return None
        if modified != written and _checksum([content[:length]]) != checksum:
            return None
        places, pickled = pickle.loads(content[length:])
        return pickle.loads(pickled, buffers=[content[place] for place in places])

    def write(self, value: Any, reducers: Mapping[type, Callable[[Any], Any]] | None = None) -> None:
        """Raises OSError. `reducers` are as in `copyreg`."""
        arrays: list[pickle.PickleBuffer] = []
        pickled = io.BytesIO()
        pickler = pickle.Pickler(pickled, protocol=5, buffer_callback=arrays.append)
        pickler.dispatch_table = reducers or {}
        pickler.dump(value)
        with _replacing(self.file) as file:
            places = []
            for array in arrays:
                file.write(bytes(-file.tell() % ALIGNMENT))
                places.append(slice(file.tell(), file.tell() + file.write(array.raw())))
            file.write(bytes(-file.tell() % WORD_BYTES))
            file.flush()
            with open(file.name, "rb") as so_far:  # mapped whole, it would be in memory beside the value
                checksum = _checksum(iter(functools.partial(so_far.read, PIECE_BYTES), b""))
            written = (int(time.time()) // CLOCK_TICK_SECONDS - 1) * CLOCK_TICK_SECONDS
            rest = pickle.dumps((places, pickled.getvalue())) + TRAILER.pack(file.tell(), written, checksum)
            file.write(rest + self._digest(rest))
            file.flush()
            if arrays:
                os.fsync(file.fileno())
                os.utime(file.name, (time.time(), written))

    def keep(self, value: Any) -> None:
        """As `write`. If that fails, the next start is only as slow as this one."""
        with suppress(OSError):
            self.write(value)

    def get(self, make: Callable[[], Value]) -> Value:
        """While one process makes the value, others wait for it."""
        with ExitStack() as stack:
            with suppress(OSError):
                self.file.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context(self.file.with_suffix(".lock").open("wb")), fcntl.LOCK_EX)
            value: Value | None = self.read()
            if not value:
                value = make()
                self.keep(value)
            return value

    def folder(self, make: Callable[[], Mapping[str, bytes]]) -> Path:
        """For a library that reads only files. It holds those that `make` gives, by name, and no others."""
        files = self.get(make)
        try:
            return _unpack(files, self.file.with_suffix(""))
        except OSError:
            temporary = tempfile.mkdtemp(prefix="bentobelt-")
            atexit.register(shutil.rmtree, temporary, ignore_errors=True)
            return _unpack(files, Path(temporary))

    def _digest(self, content: bytes | memoryview) -> bytes:
        digest = hashlib.sha256(self._stamp)
        digest.update(content)
        return digest.digest()


def files_in(folder: Path) -> dict[str, bytes]:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _unpack(files: Mapping[str, bytes], folder: Path) -> Path:
    """Others that do this at once write the same."""
    there = files_in(folder)
    for name in there.keys() - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        if there.get(name) != content:
            with _replacing(folder / name, scratch=folder.parent) as file:
                file.write(content)
    return folder


@contextmanager
def _replacing(path: Path, scratch: Path | None = None) -> Iterator[IO[bytes]]:
    """The file appears whole. Whoever has the old one mapped keeps that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch or path.parent) as folder:
        with Path(folder, "draft").open("wb") as file:
            yield file
        os.replace(file.name, path)


def _map(file: IO[bytes]) -> mmap.mmap:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes no read-only memory
    with suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped


def _checksum(pieces: Iterable[bytes | memoryview]) -> bytes:
    """Hashing gigabytes would take longer than the rest of a start, so only the sum of each page's words is hashed.

    Every piece but the last is whole pages.
    """
    digest = hashlib.sha256()
    for piece in pieces:
        if len(words := np.frombuffer(piece, np.uint64)):
            digest.update(np.add.reduceat(words, np.arange(0, len(words), PAGE_WORDS)).tobytes())
    return digest.digest()
