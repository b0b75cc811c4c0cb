"""A GGUF model as a checkpoint. Only its first start reads its headers, or imports the `gguf` package."""

import functools
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bentobelt.checkpoints.digests import stamp
from bentobelt.checkpoints.gguf.blocks import held_bits
from bentobelt.checkpoints.gguf.choosing import Chosen, choose
from bentobelt.checkpoints.gguf.index import FLOAT_TYPES, INDEX_FILE, Index
from bentobelt.checkpoints.gguf.names import Reference
from bentobelt.checkpoints.gguf.projector_files import find_tower, projectors_among
from bentobelt.checkpoints.repository import Folder, Repository, Snapshot
from bentobelt.checkpoints.vision import VisionFiles
from bentobelt.checkpoints.weights import Quantization, Weights
from bentobelt.disk_cache import CacheEntry, sources_digest
from bentobelt.errors import StartupError, brief


@dataclass(frozen=True)
class GgufFiles:
    """`Checkpoint` says what each method promises. On the hub, only headers are fetched until weights are needed."""

    location: str
    reference: Reference
    revision: str | None

    @property
    def repository(self) -> Repository:
        return self._chosen.repository

    @property
    def path(self) -> Path:
        return self.repository.folder / self._chosen.names[0]

    def file(self, name: str) -> Path | None:
        return self._converted.get(name)

    def small_files(self) -> list[Path]:
        return [file for name, file in self._converted.items() if name != INDEX_FILE]

    def pretrained(self, weights: bool) -> dict[str, Any]:
        if weights:
            raise self._refusal("it is in GGUF, which is read only for the task generation")
        return {"pretrained_model_name_or_path": str(self._converted["config.json"].parent)}

    def vision(self) -> VisionFiles | None:
        return find_tower(self, self._chosen.names[0], self._index)

    def quantization(self) -> Quantization | None:
        name = self._index.quantization
        return Quantization(name) if name else None

    def check_quantization(self) -> bool:
        return self.quantization() is not None

    def stored_bytes(self) -> int:
        return sum(self._index.shard_sizes)

    def held_bits(self) -> dict[str, float]:
        entries = self._index.entries
        by_type = {kind: held_bits(kind) for kind in {entry.type for entry in entries.values()} - {*FLOAT_TYPES}}
        return {name: by_type[entry.type] for name, entry in entries.items() if entry.type in by_type}

    def fetch_weights(self) -> list[Path]:
        files = []
        for name, size in zip(self._chosen.names, self._index.shard_sizes, strict=True):
            file = self.repository.file(name)
            if file is None:
                raise self._missing(name)
            if file.stat().st_size != size:
                raise self._refusal(f"{file} is cut short or has changed: it had {size} bytes")
            files.append(file)
        if isinstance(self.repository, Snapshot):
            self.repository.log_commit()
        return files

    def copy_to(self, path: Path) -> None:
        """So that `path` names the copy, as `location` names this."""
        is_file_name = Path(self.location).is_file()
        folder = path.parent if is_file_name else Path(str(path).removesuffix(self.reference.choice).rstrip(":"))
        files = dict(zip(self._chosen.names, self.fetch_weights(), strict=True))
        fetched = Folder(self.repository.folder).names()
        for name in projectors_among(fetched, self._chosen.names[0], is_shared=not self.repository.commit)[:1]:
            files[name] = self.repository.folder / name
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)

    def descriptions(self) -> list[Path]:
        return []

    def open_weights(self) -> AbstractContextManager[Weights]:
        from bentobelt.checkpoints.gguf.reader import open_weights  # it imports torch

        return open_weights(self.location, self.fetch_weights(), self._index)

    @functools.cached_property
    def _chosen(self) -> Chosen:
        return choose(self.location, self.reference, self.revision)

    @functools.cached_property
    def _converted(self) -> dict[str, Path]:
        try:
            entry = CacheEntry("gguf", [self._identity(), sources_digest("checkpoints/gguf/**/*.py")])
            folder = entry.folder(lambda: {name: text.encode() for name, text in self._convert().items()})
        except (ValueError, OSError, ImportError) as error:
            raise self._refusal(brief(error)) from None
        return {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}

    @functools.cached_property
    def _index(self) -> Index:
        return Index.from_json(self._converted[INDEX_FILE].read_bytes())

    def _identity(self) -> str:
        if isinstance(self.repository, Snapshot):  # a commit's files never change
            return repr((self.repository.hub_id, self.repository.commit, self._chosen.names))
        for name in self._chosen.names:
            self._size(name)
        return stamp(self.repository.folder / name for name in self._chosen.names)

    def _convert(self) -> dict[str, str]:
        from bentobelt.checkpoints.gguf.conversion import convert
        from bentobelt.checkpoints.gguf.tensors import Shard

        opener = self.repository.open
        return convert([Shard(name, self._size(name), functools.partial(opener, name)) for name in self._chosen.names])

    def _size(self, name: str) -> int:
        size = self.repository.size(name)
        if size is None:
            raise self._missing(name)
        return size

    def _missing(self, name: str) -> StartupError:
        return self._refusal(f"its file {name!r} is missing")

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot serve {self.location!r}: {reason}")
