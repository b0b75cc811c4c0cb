"""A model's files, whatever their format, in a folder or at one commit on the hub."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bentobelt.checkpoints import digests
from bentobelt.checkpoints.gguf import names
from bentobelt.checkpoints.gguf.files import GgufFiles
from bentobelt.checkpoints.pretrained import PretrainedFiles
from bentobelt.checkpoints.repository import read_json
from bentobelt.checkpoints.vision import VisionFiles
from bentobelt.checkpoints.weights import Quantization, Weights
from bentobelt.errors import StartupError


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

    def vision(self) -> VisionFiles | None:
        """None if it has no vision tower. Raises Unsupported for one whose files cannot be used."""
        return self._files.vision()

    def quantization(self) -> Quantization | None:
        """None for floats, and for a format that only transformers reads."""
        return self._files.quantization()

    def check_quantization(self) -> bool:
        """Whether it is quantized, in a way that we or transformers can load here. Any other way is refused."""
        return self._files.check_quantization()

    def stored_bytes(self) -> int | None:
        """The size of the weights' files, if that can be told without fetching them."""
        return self._files.stored_bytes()

    def held_bits(self) -> dict[str, float] | None:
        """For each weight of its quantized matrices once they are loaded, by name, if that can be told so too."""
        return self._files.held_bits()

    def copy_to(self, path: Path) -> None:
        """All that has been fetched of it."""
        self._files.copy_to(path)

    def fetch_weights(self) -> list[Path]:
        return self._files.fetch_weights()

    def source(self, with_digest: bool) -> dict[str, str | None]:
        """Which one it is. Only files that are not the hub's have a digest, for which they are read once."""
        weights = self.fetch_weights() if with_digest and not self.commit else []
        return {
            "location": self.location,
            "commit": self.commit,
            "digest": digests.digest(weights) if weights else None,
        }

    def fingerprint(self) -> str:
        """It changes when the weights do, or the files that say how to read them."""
        weights = self.fetch_weights()
        identity = digests.stamp(weights) if self.commit else digests.digest(weights)
        return f"{identity} {digests.digest(self._files.descriptions())}"

    def watch(self) -> Callable[[], None]:
        """Returns a function that raises StartupError if the weights have been written to since now."""

        def stamp() -> str | None:
            with suppress(OSError, StartupError):  # whoever reads them says what is wrong
                return None if self.commit else digests.stamp(self.fetch_weights())
            return None

        before = stamp()

        def check() -> None:
            if stamp() != before:
                raise StartupError(f"cannot serve {self.location!r}: its files changed while they were being read")

        return check

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        """What `auto_class.from_pretrained` gives, with no weight left in a file."""
        loaded = auto_class.from_pretrained(**self.pretrained(weights=True), **arguments)
        network = loaded[0] if isinstance(loaded, tuple) else loaded
        if any(file.suffix == ".bin" for file in self.fetch_weights()):  # which transformers always maps
            for tensor in (*network.parameters(), *network.buffers()):
                tensor.data = tensor.data.clone()
        return loaded

    def open_weights(self) -> AbstractContextManager[Weights]:
        """They have no keys if only transformers can read them."""
        return self._files.open_weights()
