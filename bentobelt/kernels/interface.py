"""What a model may ask of a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.batch import Span
from bentobelt.lowrank import Update
from bentobelt.quantized import Weight

# Handles that only the kernels which made them can read.
Rows: TypeAlias = Any
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
AttentionState: TypeAlias = Any

Forward: TypeAlias = Callable[[Sequence[Span]], torch.Tensor]
Activation: TypeAlias = Literal["silu", "gelu_tanh"]

# How one row of logits is drawn from. `uniform` is in [0, 1); `mask` indexes the bitsets, or is -1.
DRAW = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("uniform", "f4"), ("top_k", "i4"), ("mask", "i4")]
)
NO_TOKEN = -1  # drawn from a row that holds NaN or infinity, or allows nothing


@dataclass(frozen=True)
class Capacity:
    """The most that a model will ever be asked for, and how its KV cache is kept."""

    cache_tokens: int
    context: int
    step_tokens: int
    sequences: int
    int8_cache: bool = False  # keys and values in 8 bits, with a scale for each token and head


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Its input rows are queries, keys and values side by side."""

    heads: int
    kv_heads: int
    dim: int
    window: int  # a token sees this many positions, its own included; 0 for all
    rotary: Vector | None  # [context, rotary_dim]: cosines, then sines
    query_norm_weight: Vector | None
    key_norm_weight: Vector | None
    eps: float
    scale: float  # multiplies the scores
    rotary_dim: int  # a head's first dims are rotated, and the rest stay
    softcap: float = 0.0  # unless 0, scores become softcap * tanh(score / softcap)


class Adapter(Protocol):
    """A LoRA adapter on a device, for a span to name. Its memory is free once nothing refers to it."""

    @property
    def nbytes(self) -> int: ...


class Packer(Protocol):
    def matrix(self, *parts: Weight, bias: torch.Tensor | None = None, gate: Activation | None = None) -> Matrix:
        """Keep `parts`, each [outputs, inputs] and each in its own format, as one matrix.

        With a `gate` there are two parts, and the matrix's product is gate(the first's) * the second's.
        """


class Products(Packer, Protocol):
    """The matrix product alone, on tensors. Results are new: float32 on a CPU, and else in the model's dtype."""

    def multiply(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        """[rows, inputs] to [rows, outputs], with the matrix's bias and gate."""

    def lookup(self, tokens: torch.Tensor, table: Matrix) -> torch.Tensor:
        """[rows] to those rows of a matrix of one part."""


class Kernels(Packer, Protocol):
    """The operations of a decoder. They are valid only inside the function given to `compile`."""

    block_size: int

    def vector(self, values: torch.Tensor) -> Vector:
        """Keep a norm's weight or a rotary table, in float32."""

    def attention_state(self, attention: Attention) -> AttentionState:
        """Keep one layer's attention, with a new KV cache for it."""

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Adapter:
        """After `compile`. The columns of a matrix with a gate are those of its first part, and then its second's."""

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        """The table's rows for the step's tokens, times `scale`."""

    def norm(self, x: Rows, norm_weight: Vector, eps: float) -> Rows:
        """RMS norm."""

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        """x @ matrix.T, with each row's adapter, and the matrix's bias and gate.

        With `add_to`, the result is their sum. It is made in place, so `add_to` must not be used again.
        """

    def add(self, x: Rows, add_to: Rows, scale: float = 1.0) -> Rows:
        """add_to + scale * x, in place as in `linear`."""

    def softcap(self, x: Rows, cap: float) -> Rows:
        """cap * tanh(x / cap). It may be made in place, so `x` must not be used again."""

    def attend(self, qkv: Rows, state: AttentionState) -> Rows:
        """Norm and rotate, store every row's key and value, and only then attend. So spans may share new blocks."""

    def logit_rows(self, x: Rows) -> Rows:
        """Only the rows that need logits. Every later product must be on these."""

    def compile(self, forward: Callable[[], Rows]) -> Forward:
        """A function from spans to float32 logits [logit rows, vocabulary], which are valid until its next call."""


class Sampler(Protocol):
    def sample(self, logits: torch.Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> torch.Tensor:
        """One token a row: mask, temperature, top_k, top_p, min_p, then the inverse CDF in token order.

        Tokens that tie at a cut-off are all kept. At temperature 0 the first best token wins.
        The result is on the logits' device, and has not been waited for.
        """
