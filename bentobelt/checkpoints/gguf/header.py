"""The start of a GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader takes seconds over a vocabulary, and believes any count that a file gives.
"""

import array
import struct
from dataclasses import dataclass
from typing import IO, Any

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
# Several times what the largest vocabularies need.
MAX_HEADER_BYTES = 2**27
MAX_ITEMS = 2**22  # of all the lists together
MAX_ENTRIES = 2**16  # keys, or tensors

STRING = 8
ARRAY = 9
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "B", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class ListedTensor:
    name: str
    shape: tuple[int, ...]  # the outermost first, as torch has it
    type_number: int
    offset: int  # from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[ListedTensor]
    alignment: int
    data_start: int


def read_header(stream: IO[bytes], size: int) -> Header:
    """`size` is the whole file's."""
    _check_kind(stream.read(64))
    stream.seek(0)
    parser = _Parser(stream, size)
    parser.take(len(MAGIC))
    _check_version(parser.number("I"))
    tensor_count = parser.count(MAX_ENTRIES, "tensors")
    key_count = parser.count(MAX_ENTRIES, "keys")
    metadata = {}
    for _ in range(key_count):
        key = parser.text()
        if key in metadata:
            raise ValueError(f"it is damaged: it has the key {key!r:.80} twice")
        metadata[key] = parser.value(parser.number("I"))
    tensors = [parser.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
        raise ValueError("it is damaged: its general.alignment is no power of two")
    return Header(metadata, tensors, alignment, data_start=aligned(parser.position, alignment))


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _check_kind(start: bytes) -> None:
    if not start:
        raise ValueError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not a GGUF file: fetch the file itself with `git lfs pull`")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ValueError("it is a web page, not a GGUF file: download the file itself")
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        raise ValueError("it is in the GGML format, which came before GGUF: convert the model again")
    if start[8:9] == b"{":
        raise ValueError("it is not a GGUF file: for safetensors, give the folder that has the config.json")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise ValueError("it is not a GGUF file")


def _check_version(version: int) -> None:
    if int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS:
        raise ValueError("it is big-endian: use a little-endian file")
    if version not in VERSIONS:
        raise ValueError(f"it is of GGUF version {version}, and only 2 and 3 are supported")


class _Parser:
    """Nothing is allocated for a length before the file is known to hold it."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream = stream
        self._size = size
        self._items_left = MAX_ITEMS
        self.position = 0

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"it is damaged: its header claims at least {self.position} bytes")
        data = self._stream.read(length) if self.position <= self._size else b""
        if len(data) < length:
            raise ValueError(f"it is cut short or damaged: its header goes past its {self._size} bytes")
        return data

    def number(self, form: str) -> Any:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(form)))[0]

    def count(self, limit: int, what: str) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise ValueError(f"it is damaged: it claims {count} {what}")
        return count

    def text(self) -> str:
        length = int.from_bytes(self.take(8), "little")
        return self.take(length).decode(errors="backslashreplace")

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.text()
        if kind == ARRAY:
            return self._list()
        return self.number(_number_format(kind))

    def tensor(self) -> ListedTensor:
        name = self.text()
        dimensions = self.number("I")
        if not 0 < dimensions <= MAX_DIMENSIONS:
            raise ValueError(f"it is damaged: its tensor {name!r:.80} claims {dimensions} dimensions")
        innermost_first = [self.number("Q") for _ in range(dimensions)]
        type_number = self.number("I")
        return ListedTensor(name, tuple(reversed(innermost_first)), type_number, offset=self.number("Q"))

    def _list(self) -> list[Any]:
        kind = self.number("I")
        count = self.count(self._items_left, "items in a list")
        self._items_left -= count
        if kind == STRING:
            return [self.text() for _ in range(count)]
        form = _number_format(kind)
        return list(array.array(form, self.take(count * struct.calcsize(form))))


def _number_format(kind: int) -> str:
    if kind not in NUMBER_FORMATS:
        raise ValueError(f"it is damaged: its header has a value of the unknown type {kind}")
    return NUMBER_FORMATS[kind]
