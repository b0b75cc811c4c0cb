"""The tensors that a model's files list, once they are known to be there."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import gguf
import numpy as np

from bentobelt.checkpoints.gguf.blocks import BLOCK_TYPES
from bentobelt.checkpoints.gguf.header import Header, ListedTensor, aligned
from bentobelt.checkpoints.gguf.index import FLOAT_TYPES, Entry
from bentobelt.checkpoints.gguf.metadata import Metadata


@dataclass(frozen=True)
class Shard:
    """One of a model's files. Most models have only one."""

    name: str
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]


def locate(header: Header, shard_number: int, size: int) -> dict[str, Entry]:
    """By their names in the file. Each must start where the one before ends, so no size or offset can be wrong."""
    entries = {}
    offset = 0
    end = 0
    for tensor in header.tensors:
        kind = _type(tensor)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if tensor.name in entries:
            raise ValueError(f"it is damaged: it has the tensor {tensor.name!r:.80} twice")
        if 0 in tensor.shape or tensor.shape[-1] % block_weights:
            raise ValueError(f"it is damaged: {kind.name} cannot hold {tensor.name!r:.80} of {list(tensor.shape)}")
        if tensor.offset != offset:
            raise ValueError(f"it is damaged: {tensor.name!r:.80} does not start where the tensor before it ends")
        length = math.prod(tensor.shape) // block_weights * block_bytes
        entries[tensor.name] = Entry(shard_number, header.data_start + offset, length, kind.name, tensor.shape)
        end = header.data_start + offset + length
        offset = aligned(offset + length, header.alignment)
    if end > size:
        raise ValueError(f"it is cut short: it has {size} bytes, and its tensors need {end}")
    if entries and size > header.data_start + offset:
        raise ValueError(f"it is damaged: it has {size} bytes, and its tensors end at {end}")
    return entries


def read_numbers(shards: Sequence[Shard], entry: Entry) -> list[float]:
    """Those of a small tensor."""
    with shards[entry.shard].open() as stream:
        stream.seek(entry.start)
        data = np.frombuffer(stream.read(entry.length), np.uint8)
    numbers: list[float] = gguf.dequantize(data, gguf.GGMLQuantizationType[entry.type]).tolist()
    return numbers


def weights_by_type(entries: dict[str, Entry]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for entry in entries.values():
        counts[entry.type] += math.prod(entry.shape)
    return counts


def quantization(general: Metadata, entries: dict[str, Entry]) -> str | None:
    """The name of the publisher's mix of types, or else the commonest type. None for floats."""
    quantized = [name for name, _ in weights_by_type(entries).most_common() if name not in FLOAT_TYPES]
    if not quantized:
        return None
    mixes = {mix.value: mix.name.removeprefix("MOSTLY_") for mix in gguf.LlamaFileType if "MOSTLY_" in mix.name}
    mix = mixes.get(general.whole("file_type", 0, least=0))
    return mix if mix and mix not in FLOAT_TYPES else quantized[0]


def _type(tensor: ListedTensor) -> gguf.GGMLQuantizationType:
    known = {kind.value: kind for kind in gguf.GGMLQuantizationType}
    kind = known.get(tensor.type_number)
    if kind is None or not _can_be_read(kind):
        name = tensor.type_number if kind is None else kind.name
        raise ValueError(f"its tensor {tensor.name!r:.80} is of the type {name}, which is not supported")
    return kind


def _can_be_read(kind: gguf.GGMLQuantizationType) -> bool:
    if kind.name in FLOAT_TYPES or kind.name in BLOCK_TYPES:
        return True
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
    except NotImplementedError:
        return False
    return True
