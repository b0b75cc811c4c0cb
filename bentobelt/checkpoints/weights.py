"""A checkpoint's weights by name, whatever the format of its files."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from bentobelt.quantized import Weight


class Weights(Protocol):
    """Names and shapes are those of the unquantized model in safetensors. A dict of tensors is one."""

    def keys(self) -> Collection[str]: ...

    def get(self, name: str, /) -> "Weight | None":
        """Read anew at each call, into memory that is free again once the caller drops it."""


class LazyWeights:
    """`Weights`, from a function that reads each."""

    def __init__(self, readers: Mapping[str, Callable[[], "Weight | None"]]) -> None:
        self._readers = readers

    def keys(self) -> Collection[str]:
        return self._readers.keys()

    def get(self, name: str, /) -> "Weight | None":
        return self._readers[name]() if name in self._readers else None


class Quantization(NamedTuple):
    name: str  # such as "Q4_K_M" or "AWQ"
    has_fp8: bool = False
    reorders_inputs: bool = False  # each matrix in its own way, as with GPTQ's desc_act
    # For each weight of its narrowest matrices in safetensors, with their scales: at least, and at most.
    stored_bits: float = 8
    held_bits: float = 8
