"""What an architecture makes of a file: a transformers config, and a place for each tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from bentobelt.checkpoints.gguf.index import Conversion

Config: TypeAlias = dict[str, Any]


class Place(NamedTuple):
    """A tensor may have several, if each takes some of its rows."""

    tensor: str  # its name in GGUF
    name: str | None  # in safetensors. With {}, the tensor stacks a weight for each expert or head
    shape: tuple[int, ...]  # in GGUF
    conversion: Conversion | None = None


Places: TypeAlias = list[Place]


@dataclass(frozen=True)
class Layout:
    model_type: str
    class_name: str
    config: Config
    outside_layers: Places
    layers: Sequence[Places]  # each with names that are relative to its layer
    draft_head: Sequence[Place] = ()  # its tensors are relative to the layer after the last, and its names are whole


def within(module: str, places: Places) -> Places:
    return [place._replace(name=place.name and f"{module}.{place.name}") for place in places]


def passed_over(tensor: str, shape: tuple[int, ...] = ()) -> Place:
    """For a tensor that a file may have, and that gives no weight. It needs a shape only if it may be fused."""
    return Place(tensor, None, shape)
