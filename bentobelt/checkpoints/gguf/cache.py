"""Keeping what was made from a model's headers, so that the next start need not read them."""

import atexit
import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from bentobelt.machine import cache_folder, sources_digest

DIGESTS = "digests.json"


def cached_files(identity: str, make: Callable[[], Mapping[str, str]]) -> dict[str, Path]:
    """By name, all under one folder. They are made again if `identity` or this code has changed, or they have."""
    key = hashlib.sha256((identity + sources_digest("checkpoints/gguf/*.py")).encode()).hexdigest()[:32]
    folder = cache_folder() / "gguf" / key
    try:
        digests = dict(json.loads((folder / DIGESTS).read_bytes()))
        if digests and digests == _digests(folder):
            return {name: folder / name for name in digests}
    except (OSError, ValueError, TypeError):
        pass
    texts = make()
    try:
        _write(folder, texts)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="bentobelt-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _write(folder, texts)
    return {name: folder / name for name in texts}


def _write(folder: Path, texts: Mapping[str, str]) -> None:
    """Each file appears whole, and the digests last. Others that do this at once write the same, so need no lock."""
    folder.mkdir(parents=True, exist_ok=True)
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
    for stray in _digests(folder).keys() - digests.keys():
        (folder / stray).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        for name, text in {**texts, DIGESTS: json.dumps(digests)}.items():
            draft.write_bytes(text.encode())
            (folder / name).parent.mkdir(exist_ok=True)
            draft.replace(folder / name)


def _digests(folder: Path) -> dict[str, str]:
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != DIGESTS]
    return {file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
