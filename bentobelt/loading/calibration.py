"""How large each matrix's inputs are, from one pass over a short sample. Rounding needs to know."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bentobelt.kernels.batch import Span, block_tables
from bentobelt.kernels.interface import Capacity, Decoder
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.stored import StoredMatrix
from bentobelt.loading.encoder_decoder import EncoderDecoder
from bentobelt.loading.options import CPU
from bentobelt.quantized import as_floats

SAMPLE = Path(__file__).with_name("sample.txt")
MAX_TOKENS = 512
MAX_SOURCE = 1536
CAPACITY = Capacity(
    cache_tokens=MAX_SOURCE + MAX_TOKENS, context=MAX_TOKENS, step_tokens=MAX_TOKENS, sequences=1, state_slots=1
)
MIN_ROWS = 16  # fewer, as an expert may get, say too little
SLICE = 1024  # outputs that are in float32 at once


def sample_tokens(encode: Callable[[str], Sequence[int]]) -> list[int]:
    """`encode` adds any start token. The first token's inputs are huge, and a sample without them would mislead."""
    return list(encode(SAMPLE.read_text("utf-8"))[:MAX_TOKENS])


def run_sample(decoder: Decoder, tokens: Sequence[int]) -> None:
    tables = block_tables(decoder, range(CAPACITY.cache_tokens // decoder.block_size))
    span = Span(sequence=-1, tokens=tokens, start=0, tables=tables, logit_count=len(tokens))
    if isinstance(decoder, EncoderDecoder):
        source = decoder.facts.input_of(decoder.facts.sample(tokens))
        span = span._replace(tokens=[*[0] * source.positions(decoder.block_size), *tokens], source=source)
    decoder.forward([span])


class InputSizes:
    def __init__(self) -> None:
        self._squares: dict[Hashable, Tensor] = {}
        self._rows: Counter[Hashable] = Counter()

    def note(self, matrix: Hashable, x: Tensor) -> None:
        self._squares[matrix] = x.square().sum(0) + self._squares.get(matrix, 0)
        self._rows[matrix] += len(x)

    def of(self, matrix: Hashable, min_rows: int = MIN_ROWS) -> Tensor | None:
        """The root mean square of each of its inputs, if that is known."""
        if self._rows[matrix] < min_rows:
            return None
        sizes = (self._squares[matrix] / self._rows[matrix]).sqrt()
        return sizes if sizes.isfinite().all() and sizes.any() else None


class Observer(ReferenceBackend):
    """It notes the inputs of its matrices, which are what `make` gives. Each is in memory only while it is used."""

    def __init__(self) -> None:
        super().__init__(torch.float32, CPU)
        self.input_sizes = InputSizes()

    def make(self, stored: StoredMatrix) -> StoredMatrix:
        return stored

    def linear(self, x: Tensor, matrix: Any, add_to: Tensor | None = None) -> Tensor:
        """Its programs are not fused, so there is nothing to add to."""
        self.input_sizes.note(matrix.name, x)
        parts = matrix.read()
        if matrix.is_table:  # the head, whose logits nobody reads
            return torch.zeros(()).expand(len(x), sum(part.shape[0] for part in parts))
        pieces = []
        for part in parts:
            for first in range(0, part.shape[0], SLICE):
                pieces.append(x @ as_floats(part[first : first + SLICE]).float().T)
        out = torch.cat(pieces, 1)
        if matrix.bias is not None:
            out += matrix.bias
        return self.gated(out, matrix.gate) if matrix.gate else out

    def expert_linear(self, x: Tensor, chosen: Tensor, matrix: Any) -> Tensor:
        """An input that all experts share is noted. Their own have nothing in common, and few tokens reach each."""
        if len(x) == len(chosen):
            self.input_sizes.note(matrix.name, x)
        (stack,) = matrix.read()
        dtype = stack.dtype if isinstance(stack, Tensor) else torch.float32  # floats are widened an expert at a time
        backend = ReferenceBackend(dtype, CPU)
        return backend.expert_linear(x, chosen, backend.matrix(stack, bias=matrix.bias, experts=matrix.experts))

    def lookup(self, tokens: Tensor, table: Any) -> Tensor:
        (weight,) = table.read()
        return as_floats(weight[tokens]).float()
