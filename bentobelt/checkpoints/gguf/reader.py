"""Weights from GGUF files, under the names and in the shapes that they have in safetensors."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from io import BufferedReader
from pathlib import Path

import numpy as np
import torch

from bentobelt.checkpoints.gguf.blocks import BLOCK_TYPES, block_type
from bentobelt.checkpoints.gguf.index import Conversion, Entry, Index, Order
from bentobelt.checkpoints.weights import LazyWeights, Weights
from bentobelt.errors import StartupError
from bentobelt.quantized import Quantized, Transform, Weight, as_floats

logger = logging.getLogger(__name__)

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FIELD_DTYPES = {
    "codes": np.uint8,
    "scales": np.float32,
    "offsets": np.float32,
    "scale_multipliers": np.int8,
    "offset_multipliers": np.int8,
}
CHUNK_WEIGHTS = 2**20  # are read and unpacked at a time, which keeps the work in the CPU's cache


@contextmanager
def open_weights(location: str, files: Sequence[Path], index: Index) -> Iterator[Weights]:
    widened = {entry.type for entry in index.entries.values()} - BLOCK_TYPES.keys() - DTYPES.keys()
    if widened:
        listed = ", ".join(sorted(widened))
        logger.warning("%s has weights of the type %s, which has no kernel: they are held at 8 bits", location, listed)
    with ExitStack() as opened:
        reader = _Reader(location, [opened.enter_context(file.open("rb")) for file in files])
        yield LazyWeights({name: partial(reader.weight, name, entry) for name, entry in index.entries.items()})


class _Reader:
    """The files are read and not mapped, so none of them stays in this process's memory."""

    def __init__(self, location: str, shards: Sequence[BufferedReader]) -> None:
        self._location = location
        self._shards = shards

    def weight(self, name: str, entry: Entry) -> Weight:
        try:
            weight = self._floats(entry) if entry.type in DTYPES else self._quantized(entry)
            if len(entry.shape) == 1:
                weight = as_floats(weight).reshape(entry.shape)
            return _undo(entry.conversion, weight) if entry.conversion else weight
        except (ValueError, OSError) as error:
            raise StartupError(f"cannot serve {self._location!r}: {name} cannot be read: {error}") from None

    def _floats(self, entry: Entry) -> torch.Tensor:
        weights = torch.empty(entry.shape, dtype=DTYPES[entry.type])
        stored = weights.view(-1).view(torch.uint8).numpy()
        for start in range(0, entry.length, CHUNK_WEIGHTS):
            chunk = stored[start : start + CHUNK_WEIGHTS]
            chunk[:] = np.frombuffer(self._read(entry, start, len(chunk)), np.uint8)
        return weights

    def _quantized(self, entry: Entry) -> Quantized:
        kind = block_type(entry.type)
        rows = math.prod(entry.shape[:-1])
        row_bytes = entry.length // rows
        chunk_rows = max(1, CHUNK_WEIGHTS // entry.shape[-1])
        fields = {}
        for first in range(0, rows, chunk_rows):
            count = min(chunk_rows, rows - first)
            with np.errstate(all="ignore"):  # for a damaged scale, which is found below
                unpacked = kind.unpack(self._read(entry, first * row_bytes, count * row_bytes))
            for name, values in unpacked._asdict().items():
                if values is None:
                    continue
                if name not in fields:
                    fields[name] = np.empty((rows, values.size // count), FIELD_DTYPES[name])
                fields[name][first : first + count] = values.reshape(count, -1)
        if not all(np.isfinite(fields[name]).all() for name in fields.keys() & {"scales", "offsets"}):
            raise ValueError("the file is damaged, since a scale is not a finite number")
        tensors = {name: torch.from_numpy(values) for name, values in fields.items()}
        return Quantized(bits=kind.bits, zero=kind.zero, levels=kind.levels, transform=None, **tensors)

    def _read(self, entry: Entry, start: int, length: int) -> bytes:
        data = os.pread(self._shards[entry.shard].fileno(), length, entry.start + start)
        if len(data) < length:
            raise ValueError("the file is cut short")
        return data


def _undo(conversion: Conversion, weight: Weight) -> Weight:
    if conversion.rows:
        weight = weight[_positions(conversion.rows)]
    if conversion.columns:
        columns = _positions(conversion.columns)
        if isinstance(weight, Quantized):  # its columns share scales, so the inputs are moved to meet them
            weight = replace(weight, transform=Transform(order=columns.argsort()))
        else:
            weight = weight[:, columns]
    if conversion.added:
        weight = as_floats(weight).float() - conversion.added
    if conversion.is_negated_exp:
        weight = as_floats(weight).float().neg().log()
        if weight.isnan().any():
            raise ValueError("the file is damaged, since a rate of decay is not negative")
    if conversion.original_shape:
        weight = as_floats(weight).reshape(conversion.original_shape)
    return weight


def _positions(order: Order) -> torch.Tensor:
    runs = []
    for start, counts, strides in order:
        positions = torch.tensor(start)
        for count, stride in zip(counts, strides, strict=True):
            positions = positions[..., None] + stride * torch.arange(count)
        runs.append(positions.flatten())
    return torch.cat(runs)
