"""What a model may ask of a device, and what the engine may ask of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.graph.nodes import Activation, KVCache, Norm, Parameter, Value
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Span, Texts
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.lowrank import Update
from bentobelt.quantized import Weight

Matrix: TypeAlias = Any  # which only the kind of backend that made it can read
Forward: TypeAlias = Callable[[Sequence[Span]], Tensor]

# How one row of logits is drawn from. `uniform` is in [0, 1); `mask` indexes the bitsets, or is -1.
DRAW = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("uniform", "f4"), ("top_k", "i4"), ("mask", "i4")]
)
NO_TOKEN = -1  # drawn from a row that holds NaN or infinity, or allows nothing


@dataclass(frozen=True)
class Capacity:
    """The most that a model will ever be asked for, and how its KV cache is kept."""

    cache_tokens: int  # that fit in every layer. With 0, one page stands for all, to see what else a step takes
    context: int
    step_tokens: int
    sequences: int
    int8_cache: bool = False  # keys and values in 8 bits, with a scale for each token and head
    frees_windows: bool = True
    state_slots: int = 0  # each holds one state of all its recurrent layers. With none, it has no such layers


@dataclass(frozen=True)
class AttentionOptions:
    """How queries meet keys. A window belongs to the layer's cache."""

    scale: float
    softcap: float = 0.0
    chunk_size: int = 0  # a token sees only its own chunk of this many positions: transformers' "chunked attention"
    sinks: Tensor | None = None  # [heads]: a score that takes weight and gives no value
    bias: Tensor | None = None  # as in `ops.attend`
    is_cross: bool = False
    sees_until: Tensor | None = None  # as in `StepImages`, where a row sees past its own position


class NormWeights(NamedTuple):
    """In float32 on the device, with the norm's offset and scale in them."""

    weight: Tensor
    bias: Tensor | None


class LoadedProgram(NamedTuple):
    """A program as a backend has fused it, with its weights on that backend's device."""

    program: Program
    matrices: Mapping[Value, Matrix]  # of each Embed, Linear and ExpertLinear. An OnHost has the CPU's Encoder
    norms: Mapping[Norm, NormWeights]
    parameters: Mapping[Parameter, Tensor]
    layers: Mapping[Any, int]  # `Program.layers`, of the whole model even where the program is only a part of it


class StepRows(NamedTuple):
    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor


class Adapter(Protocol):
    """A LoRA adapter on a device, for a span to name. Its memory is free once nothing refers to it."""

    @property
    def nbytes(self) -> int: ...


class EncoderPass(Protocol):
    """One text on its way through an encoder. After an error it cannot go on."""

    def advance(self, share: float) -> None:
        """Until about this share of the work is done. At 1, all that it stores is in the cache."""

    @property
    def result(self) -> Tensor:
        """[rows, width], once all is done."""


class Encoder(Protocol):
    def encode(self, texts: Texts) -> Tensor:
        """All at once, to a new [rows, width]."""

    def begin(self, text: Texts) -> EncoderPass: ...


class Backend(Protocol):
    """It runs whole programs. For transformers' modules it also multiplies and attends alone, on tensors.

    It takes one caller at a time. Results are float32 on a CPU, and else in the model's dtype.
    """

    device: torch.device
    block_size: int
    fuses: bool  # whether it takes programs as `graph.fusion` leaves them
    # [rows, 2, width], once a program that keeps them is compiled. A step leaves those of its rows in [:, KEPT]. Before
    # it, [:, GIVEN] must have the one before each span.
    hidden_states: Tensor

    def matrix(
        self, *parts: Weight, bias: Tensor | None = None, gate: Activation | None = None, experts: int = 0
    ) -> Matrix:
        """Keep `parts`, each [outputs, inputs] and each in its own format, as one matrix.

        With a `gate` there are two parts, and the matrix's product is gate(the first's) * the second's. With
        `experts`, each part is a stack of so many matrices, one below the other, which only an ExpertLinear can use.
        """

    def allocate(self, caches: Sequence[KVCache], capacity: Capacity) -> CacheLayout:
        """A new KV cache, with these layers. What was compiled for an earlier one must not run again."""

    def compile(self, loaded: LoadedProgram) -> Forward:
        """After `allocate`. It gives float32 logits [logit rows, vocabulary], which are valid until the next step."""

    def compile_encoder(self, loaded: LoadedProgram) -> Encoder:
        """For a program that reads no cache. If it writes one, this comes after `allocate`."""

    def copy_page(self, source: int, target: int) -> None: ...

    def cached_keys(self, layer: int, blocks: Sequence[int]) -> Tensor:
        """As float32 [positions, kv_heads, dim], from a cache that is not int8."""

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Adapter:
        """After `compile`. The columns of a matrix with a gate are those of its first part, and then its second's."""

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[rows, inputs] to a new [rows, outputs], with the matrix's bias and gate."""

    def lookup(self, tokens: Tensor, table: Matrix) -> Tensor:
        """[rows] to those rows of a matrix of one part."""

    def begin(self, spans: Sequence[Span]) -> StepRows:
        """A step, for the calls of `attend` that follow."""

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        """Store the keys and values, and then attend. All are [rows, heads, dim], with any strides."""


class Decoder(Protocol):
    """A language model, on any path."""

    block_size: int
    windows: tuple[int, ...]  # as in `CacheLayout`: a span has a block table for each
    shares_blocks: bool  # whether a block computed for one sequence can serve another

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Float32 logits for the spans' logit rows, in order. Running a span again, or from position 0, is allowed."""

    def forget(self, sequence: int) -> None:
        """The sequence has ended or was preempted."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        """From updates by the names of modules. Raises Unsupported if one does not fit the model."""


class Sampler(Protocol):
    def sample(self, logits: torch.Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> torch.Tensor:
        """One token a row: mask, temperature, top_k, top_p, min_p, then the inverse CDF in token order.

        Tokens that tie at a cut-off are all kept. At temperature 0 the first best token wins.
        The result is on the logits' device, and has not been waited for.
        """

    def likeliest(self, logits: torch.Tensor, count: int) -> torch.Tensor:
        """Float32 [rows, 1 + 2 * count]: log(sum(exp(logit - the best))), the best logits in order, and their tokens.

        `count` is from 1 to the vocabulary.
        """
