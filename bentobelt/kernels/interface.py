"""What a model may ask of a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.batch import Span

# Handles that only the kernels which made them can read.
Rows: TypeAlias = Any
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
AttentionState: TypeAlias = Any

Forward: TypeAlias = Callable[[Sequence[Span]], torch.Tensor]

# How one row of logits is drawn from. `uniform` is in [0, 1); `mask` indexes the bitsets, or is -1.
DRAW = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("uniform", "f4"), ("top_k", "i4"), ("mask", "i4")]
)
NO_TOKEN = -1  # drawn from a row that holds NaN or infinity, or allows nothing


@dataclass(frozen=True)
class Capacity:
    """The most that a model will ever be asked for."""

    cache_tokens: int
    context: int
    step_tokens: int
    sequences: int


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Its input rows are queries, keys and values side by side."""

    heads: int
    kv_heads: int
    dim: int
    window: int  # a token sees this many positions, its own included; 0 for all
    rotary: Vector | None  # [context, dim]: cosines, then sines
    query_norm_weight: Vector | None
    key_norm_weight: Vector | None
    eps: float


class Kernels(Protocol):
    """The operations of a decoder. They are valid only inside the function given to `compile`."""

    block_size: int

    def matrix(self, *parts: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        """Keep `parts`, each [outputs, inputs], as one matrix. A gated one has two parts: gate and up."""

    def vector(self, values: torch.Tensor) -> Vector:
        """Keep a norm's weight or a rotary table, in float32."""

    def attention_state(self, attention: Attention) -> AttentionState:
        """Keep one layer's attention, with a new KV cache for it."""

    def embed(self, table: Matrix) -> Rows:
        """The table's rows for the step's tokens."""

    def norm(self, x: Rows, norm_weight: Vector, eps: float) -> Rows:
        """RMS norm."""

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        """x @ matrix.T + bias, or silu(gate) * up for a gated matrix.

        With `add_to`, the result is their sum. It is made in place, so `add_to` must not be used again.
        """

    def attend(self, qkv: Rows, state: AttentionState) -> Rows:
        """Norm and rotate, store every row's key and value, and only then attend. So spans may share new blocks."""

    def logit_rows(self, x: Rows) -> Rows:
        """Only the rows that need logits."""

    def compile(self, forward: Callable[[], Rows]) -> Forward:
        """A function from spans to float32 logits [logit rows, vocabulary], which are valid until its next call."""


class Sampler(Protocol):
    def sample(self, logits: torch.Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> list[int]:
        """One token a row: mask, temperature, top_k, top_p, min_p, then the inverse CDF in token order.

        Tokens that tie at a cut-off are all kept. At temperature 0 the first best token wins.
        """
