"""A model's files, as an architecture sees them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from bentobelt.checkpoints.gguf.index import Entry
from bentobelt.checkpoints.gguf.metadata import Metadata


class Source:
    """Draft layers for multi-token prediction come after the model's own `layers`. Their tensors may go unused."""

    def __init__(
        self, metadata: Metadata, stored: Mapping[str, Entry], vocabulary: int, read: Callable[[Entry], list[float]]
    ) -> None:
        self.metadata = metadata
        self.vocabulary = vocabulary
        self._read = read
        self._blocks = metadata.whole("block_count")
        if self._blocks > len(stored):
            raise ValueError(f"it has {len(stored)} tensors, too few for its {self._blocks} layers")
        self.layers = self._blocks - metadata.whole("nextn_predict_layers", 0, least=0)
        if self.layers < 1:
            raise metadata.refusal("nextn_predict_layers")
        drafts = tuple(f"blk.{number}." for number in range(self.layers, self._blocks))
        self._stored = stored
        self.unused = {name for name in stored if not name.startswith(drafts)}
        if drafts and not any(name.startswith("blk.") for name in self.unused):
            raise ValueError("it has only the layers that draft for a model: give the model's own file")

    def has(self, tensor: str) -> bool:
        return tensor in self._stored

    def any_layer_has(self, tensor: str) -> bool:
        return any(self.has(f"blk.{layer}.{tensor}") for layer in range(self.layers))

    def take(self, tensor: str, shape: tuple[int, ...]) -> Entry:
        if tensor not in self._stored:
            raise ValueError(f"it lacks the tensor {tensor}")
        entry = self._stored[tensor]
        if (1,) * (len(shape) - len(entry.shape)) + entry.shape != shape:  # llama-quantize drops outer axes of 1
            raise ValueError(f"its tensor {tensor} is {list(entry.shape)}, and its metadata makes it {list(shape)}")
        self.unused.discard(tensor)
        return replace(entry, shape=shape)

    def numbers(self, tensor: str, count: int) -> list[float]:
        """Takes a small tensor that stands for a part of the config."""
        return self._read(self.take(tensor, (count,)))

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A file gives one number for all the layers, or a list."""
        if not self.metadata.has_list(key):
            return [self.metadata.whole(key, default, least=0)] * self.layers
        values = self.metadata.items(key, int, self._blocks)
        if min(values) < 0:
            raise self.metadata.refusal(key)
        return values[: self.layers]

    def size(self, key: str, default: int | None = None) -> int:
        """The one that all the layers have, but for those with 0, which lack that part."""
        sizes = set(self.by_layer(key, default)) - {0}
        if len(sizes) != 1:
            raise self.metadata.refusal(key)
        return sizes.pop()
