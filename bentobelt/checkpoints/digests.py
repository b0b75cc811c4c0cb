"""Telling files by their content. A size and a time do not: a fine-tune has its base's size, and images fix times."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bentobelt.disk_cache import CLOCK_TICK_SECONDS, CacheEntry
from bentobelt.errors import StartupError, brief

READERS = 4


def stamp(files: Iterable[Path]) -> str:
    """It changes whenever one of them is written or replaced, since no program can set a ctime. None is read."""
    facts = []
    for file in files:
        status = file.stat()
        facts.append((str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def digest(files: Sequence[Path]) -> str:
    """Of one file, its SHA-256. Of several, the SHA-256 of theirs, each in hex on a line."""
    with ThreadPoolExecutor(READERS) as readers:
        digests = list(readers.map(_file_digest, files))
    if len(digests) == 1:
        return f"sha256:{digests[0]}"
    return "sha256:" + hashlib.sha256("".join(f"{each}\n" for each in digests).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    """A file is read once, and again only when its stamp has changed."""
    try:
        before = stamp([file])
        entry = CacheEntry("digests", [before])
        if kept := entry.read():
            return str(kept)
        is_settled = time.time() - file.stat().st_ctime > CLOCK_TICK_SECONDS  # or a write might not show in it
        with file.open("rb") as opened:
            found = hashlib.file_digest(opened, "sha256").hexdigest()
        if is_settled and stamp([file]) == before:
            entry.keep(found)
        return found
    except OSError as error:
        raise StartupError(f"cannot read {file}: {brief(error)}") from None
