"""Where each weight is in a model's GGUF files, and what the converter did to it."""

import json
from dataclasses import asdict, dataclass

INDEX_FILE = "gguf_index.json"
FLOAT_TYPES = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Entry:
    shard: int
    start: int  # in bytes, from the start of the file
    length: int
    type: str
    shape: tuple[int, ...]
    interleaved_heads: int = 0  # if so many heads each have their two rotary halves in alternate rows
    added: float = 0  # to every weight


@dataclass(frozen=True)
class Index:
    entries: dict[str, Entry]  # by their names in safetensors
    shard_sizes: list[int]
    quantization: str | None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "Index":
        fields = json.loads(text)
        entries = {name: Entry(**entry | {"shape": tuple(entry["shape"])}) for name, entry in fields["entries"].items()}
        return cls(**fields | {"entries": entries})
