"""A model's files, whatever their format, in a folder or at one commit on the hub."""

import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bentobelt.checkpoints.pretrained import PretrainedFiles
from bentobelt.checkpoints.repository import read_json
from bentobelt.checkpoints.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """What cannot be fetched or served raises StartupError."""

    location: str  # a folder or a hub id
    revision: str | None = None

    @functools.cached_property
    def _files(self) -> PretrainedFiles:
        return PretrainedFiles(self.location, self.revision)

    @property
    def is_folder(self) -> bool:
        return Path(self.location).is_dir()

    @property
    def folder(self) -> Path:
        """On the hub, the cache's folder for the commit. It holds only what has been fetched."""
        return self._files.repository.folder

    @property
    def commit(self) -> str | None:
        """None unless it is on the hub."""
        return self._files.repository.commit

    def file(self, name: str) -> Path | None:
        """None only if the model has no such file."""
        return self._files.file(name)

    def read_json(self, name: str) -> Any:
        return read_json(self.file(name), self.location)

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        """Arguments for `from_pretrained`, once the small files, and the weights if asked for, are here."""
        return self._files.pretrained(weights)

    def quantization(self) -> str | None:
        """Such as "Q4_K_M" or "AWQ". None for floats, and for a format that only transformers reads."""
        return self._files.quantization()

    def check_quantization(self) -> bool:
        """Whether it is quantized, in a way that we or transformers can load here. Any other way is refused."""
        return self._files.check_quantization()

    def stored_bytes(self) -> int | None:
        """The size of the weights' files, if that can be told without fetching them."""
        return self._files.stored_bytes()

    def weight_files(self) -> list[Path]:
        """They are fetched last, so they show that all else has been."""
        return self._files.weight_files()

    def fingerprint(self) -> str:
        """It changes when the weights' files do. They are fetched, but not read."""
        return self._files.fingerprint()

    def open_weights(self) -> AbstractContextManager[Weights]:
        """They have no keys if only transformers can read them."""
        return self._files.open_weights()
