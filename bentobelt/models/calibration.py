"""How large each matrix's inputs are, from one pass over a short sample. Rounding needs to know."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Activation, Capacity
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.kernels.pytorch.products import ACTIVATIONS
from bentobelt.models.interface import Decoder
from bentobelt.models.options import CPU
from bentobelt.models.stored import StoredMatrix
from bentobelt.quantized import Weight, as_floats

SAMPLE = Path(__file__).with_name("sample.txt")
MAX_TOKENS = 512
CAPACITY = Capacity(cache_tokens=MAX_TOKENS, context=MAX_TOKENS, step_tokens=MAX_TOKENS, sequences=1)
MIN_ROWS = 16  # fewer, as an expert may get, say too little
SLICE = 1024  # outputs that are in float32 at once


def sample_tokens(encode: Callable[[str], Sequence[int]]) -> list[int]:
    """`encode` adds any start token. The first token's inputs are huge, and a sample without them would mislead."""
    return list(encode(SAMPLE.read_text("utf-8"))[:MAX_TOKENS])


def run_sample(decoder: Decoder, tokens: Sequence[int]) -> None:
    blocks = range(MAX_TOKENS // decoder.block_size)
    decoder.forward([Span(sequence=-1, tokens=tokens, start=0, blocks=blocks, logit_count=len(tokens))])


class Gauge:
    """Products in float32 that note their inputs' sizes. A matrix is in memory only while it is multiplied by."""

    def __init__(self) -> None:
        self._squares: dict[str, Tensor] = {}
        self._rows: dict[str, int] = {}

    def input_sizes(self, name: str) -> Tensor | None:
        """The root mean square of each input of a matrix, if that is known."""
        if self._rows.get(name, 0) < MIN_ROWS:
            return None
        sizes = (self._squares[name] / self._rows[name]).sqrt()
        return sizes if sizes.isfinite().all() and sizes.any() else None

    def make(self, stored: StoredMatrix) -> StoredMatrix:
        return stored

    def matrix(self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None) -> StoredMatrix:
        return StoredMatrix(f"unnamed {id(parts)}", lambda: list(parts), bias, gate)

    def multiply(self, x: Tensor, matrix: StoredMatrix) -> Tensor:
        device = x.device
        x = x.to(CPU, torch.float32)
        self._squares[matrix.name] = x.square().sum(0) + self._squares.get(matrix.name, 0)
        self._rows[matrix.name] = len(x) + self._rows.get(matrix.name, 0)
        parts = matrix.read()
        if matrix.is_table:  # the head, whose logits nobody reads
            return torch.zeros((), device=device).expand(len(x), sum(part.shape[0] for part in parts))
        pieces = []
        for part in parts:
            for first in range(0, part.shape[0], SLICE):
                pieces.append(x @ as_floats(part[first : first + SLICE]).float().T)
        out = torch.cat(pieces, 1)
        if matrix.bias is not None:
            out += matrix.bias
        if matrix.gate:
            gate, up = out.chunk(2, 1)
            out = ACTIVATIONS[matrix.gate](gate) * up
        return out.to(device)

    def lookup(self, tokens: Tensor, table: StoredMatrix) -> Tensor:
        (weight,) = table.read()
        return as_floats(weight[tokens.cpu()]).to(tokens.device, torch.float32)


class GaugeKernels(TorchKernels):
    """For the tuned path. They take what `Gauge.make` gives as their matrices."""

    def __init__(self, gauge: Gauge) -> None:
        super().__init__(torch.float32, CAPACITY, CPU)
        self._gauge = gauge

    def embed(self, table: Any, scale: float = 1.0) -> Tensor:
        return self._gauge.lookup(self.indices.tokens, table) * scale

    def linear(self, x: Tensor, matrix: Any, add_to: Tensor | None = None) -> Tensor:
        out = self._gauge.multiply(x, matrix)
        return out if add_to is None else out + add_to
