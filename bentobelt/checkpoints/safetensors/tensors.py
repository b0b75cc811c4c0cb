"""The tensors of safetensors files, as they are stored."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bentobelt.errors import StartupError, brief

HEADER_LENGTH_BYTES = 8
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class StoredTensor:
    """It is read, never mapped: the pages of a mapped file would count as this process's memory."""

    name: str
    file: Path
    start: int
    type_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in DTYPES:
            raise StartupError(f"{self.name!r} in {self.file} has the type {self.type_name}, which is not supported")
        return DTYPES[self.type_name]

    def read(self, index: int | None = None) -> Tensor:
        """All of it, or one index of its first dimension."""
        shape = self.shape if index is None else self.shape[1:]
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        try:
            with self.file.open("rb") as file:
                file.seek(self.start + (index or 0) * tensor.nbytes)
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise StartupError(f"cannot read {self.file}: {brief(error)}") from None
        if count != tensor.nbytes:
            raise StartupError(f"the file {self.file} was cut short while it was being read")
        return tensor


def list_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for file in files for tensor in _tensors_in(file)}


def _tensors_in(path: Path) -> Collection[StoredTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks every size and offset
            length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"the file {path} is damaged: {brief(error)!r}") from None
    header.pop("__metadata__", None)
    data_start = HEADER_LENGTH_BYTES + length
    return [
        StoredTensor(name, path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    ]
