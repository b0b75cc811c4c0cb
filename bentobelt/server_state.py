"""What a worker leaves for the one that is started in its place. It lasts as long as `bentoml serve` does."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

VARIABLE = "_BENTOBELT_STATE"


def create() -> Callable[[], None]:
    """In the supervisor, before it starts a worker. Returns what deletes it. Only this user can write there."""
    folder = tempfile.TemporaryDirectory(prefix="bentobelt-")
    os.environ[VARIABLE] = folder.name
    return folder.cleanup


def read(name: str) -> Any:
    """None if no worker has written it."""
    file = _file(name)
    is_own = file and file.exists() and file.stat().st_uid == os.getuid()
    return pickle.loads(file.read_bytes()) if file and is_own else None


def write(name: str, value: Any) -> None:
    """It does nothing in a process that has no supervisor."""
    if file := _file(name):
        draft = file.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps(value))
        draft.replace(file)


def _file(name: str) -> Path | None:
    folder = os.environ.get(VARIABLE)
    return Path(folder, hashlib.sha256(name.encode()).hexdigest()[:32]) if folder else None
