"""Where each weight is in a model's GGUF files, and what the converter did to it."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

INDEX_FILE = "gguf_index.json"
FLOAT_TYPES = ("F32", "F16", "BF16")


class Strided(NamedTuple):
    """The numbers that nested loops make, from `start`. The last loop is the innermost."""

    start: int
    counts: tuple[int, ...]
    strides: tuple[int, ...]


Order: TypeAlias = tuple[Strided, ...]  # where in the file's tensor each row or column is. Empty if nothing has moved


class Conversion(NamedTuple):
    """What the converter did to a weight, which the reader undoes."""

    rows: Order = ()
    columns: Order = ()
    added: float = 0
    is_negated_exp: bool = False  # the file has -exp(weight)
    original_shape: tuple[int, ...] = ()  # if it had another


@dataclass(frozen=True)
class Entry:
    shard: int
    start: int  # in bytes, from the start of the file
    length: int
    type: str
    shape: tuple[int, ...]
    conversion: Conversion | None = None


@dataclass(frozen=True)
class Index:
    entries: dict[str, Entry]  # by their names in safetensors
    shard_sizes: list[int]
    quantization: str | None
    architecture: str = ""
    rope_sections: list[int] = field(default_factory=list)  # for M-RoPE

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def from_json(cls, text: bytes) -> "Index":
        fields = json.loads(text)
        return cls(**fields | {"entries": {name: _entry(entry) for name, entry in fields["entries"].items()}})


def _entry(fields: dict[str, Any]) -> Entry:
    conversion = None
    if fields["conversion"]:
        rows, columns, added, is_negated_exp, original_shape = fields["conversion"]
        conversion = Conversion(_order(rows), _order(columns), added, is_negated_exp, tuple(original_shape))
    return Entry(fields["shard"], fields["start"], fields["length"], fields["type"], tuple(fields["shape"]), conversion)


def _order(runs: list[Any]) -> Order:
    return tuple(Strided(start, tuple(counts), tuple(strides)) for start, counts, strides in runs)
