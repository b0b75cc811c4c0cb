"""What one start works out and later ones reuse: compiled kernels, packed weights, tokenizers and smaller facts.

An entry is one file: the value's arrays, its pickle, the length of that, and a checksum of it all. It is named after
the facts that it follows from, so it is never stale. One that is damaged is as none, so all can be deleted at any time.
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
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

Value = TypeVar("Value")

ALIGNMENT = 64  # bytes, of each array
WORD_BYTES = 8
PAGE_WORDS = 512
CHECKSUM_BYTES = 32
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
            mapped = _map(self.file)
        except (OSError, ValueError):  # it is missing, or empty
            return None
        content = memoryview(mapped)[:-CHECKSUM_BYTES]
        if len(content) % WORD_BYTES or _checksum([content], self._stamp) != mapped[-CHECKSUM_BYTES:]:
            return None
        length = int.from_bytes(content[-WORD_BYTES:], "little")
        places, pickled = pickle.loads(content[-WORD_BYTES - length :])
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
            index = pickle.dumps((places, pickled.getvalue()))
            index += bytes(-(file.tell() + len(index)) % WORD_BYTES)
            file.write(index + len(index).to_bytes(WORD_BYTES, "little"))
            file.flush()
            with open(file.name, "rb") as written:  # mapped whole, it would be in memory beside the value
                file.write(_checksum(iter(functools.partial(written.read, PIECE_BYTES), b""), self._stamp))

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


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch takes no read-only memory
    with suppress(AttributeError, OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped


def _checksum(pieces: Iterable[bytes | memoryview], stamp: bytes) -> bytes:
    """Hashing gigabytes would take longer than the rest of a start, so only the sum of each page's words is hashed.

    Every piece but the last is whole pages.
    """
    digest = hashlib.sha256(stamp)
    for piece in pieces:
        words = np.frombuffer(piece, np.uint64)
        digest.update(np.add.reduceat(words, np.arange(0, len(words), PAGE_WORDS)).tobytes())
    return digest.digest()
