"""Small results in the cache, so that a later start need not work them out again."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bentobelt.machine import cache_folder


class Record:
    """A JSON value. It is named after the `facts` that it follows from, so it is never stale."""

    def __init__(self, kind: str, facts: Iterable[str | bytes]) -> None:
        digest = hashlib.sha256()
        for fact in facts:
            digest.update(_checksum(fact if isinstance(fact, bytes) else os.fsencode(fact)))
        self._file = cache_folder() / kind / digest.hexdigest()[:32]

    def read(self) -> Any:
        """None if it is missing or damaged."""
        with suppress(OSError):
            checksum, _, body = self._file.read_bytes().partition(b"\n")
            if checksum == _checksum(body):
                return json.loads(body)
        return None

    def write(self, value: Any) -> None:
        """If the cache cannot be written to, the next start is as slow as this one."""
        body = json.dumps(value).encode()
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._file.parent) as folder:
                draft = Path(folder, "draft")
                draft.write_bytes(_checksum(body) + b"\n" + body)
                draft.replace(self._file)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
