"""A model's files, whatever their format, in a folder or at one commit on the hub."""

import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bentobelt.checkpoints.gguf import names
from bentobelt.checkpoints.gguf.files import GgufFiles
from bentobelt.checkpoints.pretrained import PretrainedFiles
from bentobelt.checkpoints.repository import read_json
from bentobelt.checkpoints.weights import Quantization, Weights


@dataclass(frozen=True)
class Checkpoint:
    """What cannot be fetched or served raises StartupError."""

    location: str  # a folder, a hub id, a GGUF file, or either of the first two with a colon and a GGUF type
    revision: str | None = None

    @functools.cached_property
    def _files(self) -> PretrainedFiles | GgufFiles:
        if reference := names.parse(self.location):
            return GgufFiles(self.location, reference, self.revision)
        return PretrainedFiles(self.location, self.revision)

    @property
    def path(self) -> Path:
        """Its folder, or its first GGUF file. For the hub that is in the cache, which holds only what was fetched."""
        return self._files.path

    @property
    def commit(self) -> str | None:
        """None unless it is on the hub."""
        return self._files.repository.commit

    def file(self, name: str) -> Path | None:
        """None only if the model has no such file."""
        return self._files.file(name)

    def small_files(self) -> list[Path]:
        """Its config, and all that its tokenizer is made from."""
        return self._files.small_files()

    def read_json(self, name: str) -> Any:
        return read_json(self.file(name), self.location)

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        """Arguments for `from_pretrained`, once the small files, and the weights if asked for, are here."""
        return self._files.pretrained(weights)

    def quantization(self) -> Quantization | None:
        """None for floats, and for a format that only transformers reads."""
        return self._files.quantization()

    def check_quantization(self) -> bool:
        """Whether it is quantized, in a way that we or transformers can load here. Any other way is refused."""
        return self._files.check_quantization()

    def stored_bytes(self) -> int | None:
        """The size of the weights' files, if that can be told without fetching them."""
        return self._files.stored_bytes()

    def copy_to(self, path: Path) -> None:
        """All that has been fetched of it."""
        self._files.copy_to(path)

    def fingerprint(self) -> str:
        """It changes when the weights' files do. They are fetched, but not read."""
        return self._files.fingerprint()

    def open_weights(self) -> AbstractContextManager[Weights]:
        """They have no keys if only transformers can read them."""
        return self._files.open_weights()
