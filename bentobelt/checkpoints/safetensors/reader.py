"""Weights by the names of the unquantized model."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bentobelt.checkpoints.safetensors.schemes import Scheme
from bentobelt.checkpoints.safetensors.tensors import list_tensors
from bentobelt.checkpoints.weights import Weights
from bentobelt.quantized import Weight


@contextmanager
def open_weights(files: Sequence[Path], scheme: Scheme | None) -> Iterator[Weights]:
    yield _Weights(files)


class _Weights:
    def __init__(self, files: Sequence[Path]) -> None:
        self._tensors = list_tensors(files)

    def keys(self) -> Collection[str]:
        return self._tensors.keys()

    def get(self, name: str, /) -> Weight | None:
        return self._tensors[name].read() if name in self._tensors else None
