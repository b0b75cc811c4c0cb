"""The operations of a program. `ops` makes them, and `fusion` makes the forms that do several things at once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu", "quick_gelu", "sigmoid", "relu", "relu2"]
QUICK_GELU_SLOPE = 1.702  # it is x * sigmoid(QUICK_GELU_SLOPE * x)
STATE_ALIGNMENT = 32  # floats. A state starts at a multiple of this, and a backend may pad its rows to one


class Module(NamedTuple):
    """A checkpoint's matrix `{name}.weight`. It has a bias if the checkpoint has one."""

    name: str
    outputs: int
    inputs: int
    is_table: bool = False  # an embedding or a head, which are never rounded to fewer than 8 bits
    tied_to: "Module | None" = None  # which takes its place, unless the checkpoint holds another matrix for it
    is_exact: bool = False  # a small one that decides much, such as a router, which is never rounded
    experts: int = 0  # unless 0, it is a stack of this many such matrices, as `checkpoints.stacks` finds them
    order: tuple[int, ...] = ()  # if any, output i is the stored matrix's row order[i]
    lacks_bias: bool = False  # by design, though the matrices that it is joined with may have one
    taps: int = 0  # unless 0, it is stored as a convolution, and its inputs are this many frames side by side
    stored_shape: tuple[int, ...] = ()  # of its inputs, if it is stored as a convolution over a patch
    is_transposed: bool = False  # it is stored as [inputs, outputs]

    @property
    def size(self) -> int:
        return self.outputs * self.inputs * (self.experts or 1)


class Parameter(NamedTuple):
    """A checkpoint's small tensor, by its whole name. It is held in float32."""

    name: str
    shape: tuple[int, ...]
    default: Callable[[tuple[int, ...]], torch.Tensor] | None = None  # from its shape, if the checkpoint lacks it
    prepare: Callable[[torch.Tensor], torch.Tensor] | None = None  # from the stored tensor to the one that is held


class Norm(NamedTuple):
    """It norms each `size` numbers apart, and multiplies them by (`{name}.weight` + offset) * scale."""

    name: str | None  # None if it has no weight, which then counts as 1
    size: int
    eps: float
    offset: float = 0.0
    scale: float = 1.0


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]  # float32 values, one for each pair of the dims that are rotated
    attention_factor: float = 1.0  # multiplies the cosines and sines
    growth: float = 0.0  # and so does 1 + growth * log(1 + position // period)
    period: int = 1
    axes: tuple[int, ...] = ()  # for M-RoPE: which of an image token's three positions each frequency takes

    @property
    def dim(self) -> int:
        """This many of a head's first dims are rotated: dim i together with dim i + dim / 2."""
        return 2 * len(self.frequencies)

    def table(self, start: int, stop: int) -> torch.Tensor:
        """[positions, dim]: cosines, then sines, from the same float32 angles as transformers takes."""
        positions = torch.arange(start, stop)
        angles = torch.outer(positions.float(), torch.tensor(self.frequencies, dtype=torch.float32))
        factors = self.attention_factor * (1 + self.growth * (positions // self.period).float().log1p())
        return torch.cat([angles.cos(), angles.sin_()], 1).mul_(factors[:, None])

    def picks(self, positions: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The indices in its table of the turns [rows, dim] for M-RoPE's positions [rows, 3]."""
        return positions[:, list(self.axes * 2)].astype(np.int64), np.arange(self.dim)


class KVCache(NamedTuple):
    """What one layer keeps of each token."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int = 0  # a token sees this many positions, its own included, and earlier ones are freed. 0 for all
    is_latent: bool = False  # a value is the first `value_dim` numbers of its key, and is not kept apart
    holds_source: bool = False  # a sequence's first blocks hold what its encoder gave, for cross attention


class Router(NamedTuple):
    """How a row's experts are chosen from their logits, and weighted."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True  # the chosen scores are divided by their sum and `eps`
    eps: float = 0.0
    scale: float = 1.0
    groups: int = 1  # only the experts of the `top_groups` with the best two scores can be chosen
    top_groups: int = 1
    choice_bias: Parameter | None = None  # added to the scores for the choice alone
    expert_scales: Parameter | None = None


@dataclass(frozen=True, eq=False)
class Value:
    """A row of `width` numbers for each token. Its class says how it is computed from its `inputs`."""

    inputs: tuple["Value", ...] = field(repr=False)  # written out, they would double with each residual
    width: int

    @property
    def parameters(self) -> list[Parameter]:
        return [each for each in vars(self).values() if isinstance(each, Parameter)]

    @property
    def operands(self) -> list["Value"]:
        """The inputs whose rows it reads. What a Store keeps, it finds in the cache."""
        return [each for each in self.inputs if not isinstance(each, Store)]


class Input(Value):
    """The rows that an encoder is given in place of tokens."""


class LogitRows(Value):
    """Only the rows of the tokens that need logits. A second input is not read, but must be computed."""


class KeepHidden(Value):
    """Its input, which is also left in the backend's `hidden_states`."""


class PreviousHidden(Value):
    """What its input, a KeepHidden, has kept for the token before each. A span's first token is given its row.

    With no input, every span is one token.
    """


class Multiply(Value):
    """Element by element. A second input that is one number wide multiplies the whole row."""


class WeightedSum(Value):
    """Of the results of each row's experts, in the order of the second input, which is their routing."""


@dataclass(frozen=True, eq=False)
class Scale(Value):
    by: Parameter  # as wide as a row, or one number


@dataclass(frozen=True, eq=False)
class Shift(Value):
    by: Parameter  # as wide as a row


@dataclass(frozen=True, eq=False)
class Positions(Value):
    """The table's row for each token's position."""

    table: Parameter
    offset: int  # the row of position 0

    @property
    def count(self) -> int:
        return self.table.shape[0] - self.offset


@dataclass(frozen=True, eq=False)
class Clamp(Value):
    low: float
    high: float
    shift: float  # added afterwards


@dataclass(frozen=True, eq=False)
class ClampBy(Value):
    low: Parameter  # each is one number
    high: Parameter


@dataclass(frozen=True, eq=False)
class InsertImages(Value):
    """The rows of an image's tokens become its features, from this column on. Other rows stay as they are."""

    column: int
    adds: bool  # the features are added to those rows instead


@dataclass(frozen=True, eq=False)
class Join(Value):
    """Each head of the first input, followed by that of the second."""

    heads: int


@dataclass(frozen=True, eq=False)
class Embed(Value):
    table: Module
    scale: float


@dataclass(frozen=True, eq=False)
class Linear(Value):
    """The modules' products with the first input, side by side. Once fused, any second input is added to them."""

    modules: tuple[Module, ...]
    gate: Activation | None = None  # once fused: the result is gate(their first half) * their second


@dataclass(frozen=True, eq=False)
class Route(Value):
    """A routing: the numbers of a row's experts, and then their weights. It is float32 on any device."""

    experts: int
    router: Router | None  # with none, each row goes to every expert, in order

    @property
    def top_k(self) -> int:
        return self.width // 2

    @property
    def parameters(self) -> list[Parameter]:
        return [each for each in self.router or () if isinstance(each, Parameter)]


class GivenRoute(Route):
    """Its input is a routing that has been worked out on another device."""


@dataclass(frozen=True, eq=False)
class OnHost(Value):
    """The CPU computes `result`, a value of another program, whose Input is these inputs side by side."""

    result: Value = field(repr=False)


@dataclass(frozen=True, eq=False)
class ExpertLinear(Value):
    """A row's products with each of its experts, side by side. The second input is its routing.

    The first is one input for all of them, or one for each, side by side.
    """

    modules: tuple[Module, ...]
    gate: Activation | None = None  # once fused: there are two modules, and the result is gate(the first's) * the other


@dataclass(frozen=True, eq=False)
class RmsNorm(Value):
    norm: Norm


@dataclass(frozen=True, eq=False)
class LayerNorm(Value):
    norm: Norm


@dataclass(frozen=True, eq=False)
class Activate(Value):
    function: Activation


@dataclass(frozen=True, eq=False)
class Add(Value):
    scale: float  # of the second input


@dataclass(frozen=True, eq=False)
class Softcap(Value):
    cap: float


@dataclass(frozen=True, eq=False)
class Slice(Value):
    """It shares its input's memory."""

    start: int


@dataclass(frozen=True, eq=False)
class Rope(Value):
    head_dim: int
    rotary: Rotary


@dataclass(frozen=True, eq=False)
class RopeBy(Value):
    """The second input has each row's cosines and then its sines: for one head, or for a few that repeat."""

    head_dim: int


@dataclass(frozen=True, eq=False)
class Attend(Value):
    """Every row's key and value are stored before any row attends, so the sequences of a step may share new blocks.

    Its inputs are queries, keys and values. A latent cache takes no values. With queries alone, it stores nothing, and
    reads the cache of the earlier layer that has the same `cache_name`. With queries and a Store, it attends across.
    """

    cache: KVCache
    scale: float
    softcap: float
    sinks: Parameter | None = None
    cache_name: str | None = None
    norms: tuple[Norm, ...] = ()  # once fused: of each head of the queries, and of the keys
    rotary: Rotary | None = None  # once fused: it turns both, after those norms
    bias: Parameter | None = None  # as in `ops.attend`
    sees_whole_images: bool = False  # an image's token sees the later ones of that image too
    only_stores: bool = False  # nothing attends, and its rows mean nothing

    @property
    def is_cross(self) -> bool:
        return isinstance(self.inputs[-1], Store)


@dataclass(frozen=True, eq=False)
class Store(Value):
    """It ends an encoder: the keys and values of its tokens go into a decoder layer's cache. It has no rows."""

    cache: KVCache
    cache_name: str


@dataclass(frozen=True, eq=False)
class AttendWithin(Value):
    head_dim: int
    scale: float
    bias: Parameter | None  # as in `ops.attend`
    window: int  # a token sees those that are fewer than this many positions away. 0 for all
    is_causal: bool


class Recurrent(Value):
    """It carries a state of float32 from each token of a sequence to the next. That starts as zeros."""

    @property
    def state_size(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class CausalConv(Recurrent):
    """Its state is its last inputs, the oldest first: [taps - 1, width]."""

    weight: Parameter  # [width, 1, taps]
    bias: Parameter | None
    activation: Activation | None

    @property
    def taps(self) -> int:
        return self.weight.shape[2]

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.width


@dataclass(frozen=True, eq=False)
class Scan(Recurrent):
    """Each head has a state S of [key_dim, value_dim]. Its inputs are q, k, v, dt, and for the delta rule, beta.

    With dt = softplus(dt + dt_bias), each token does S *= exp(-exp(a_log) * dt), then S += k (x) u, and gives S^T q.
    For the delta rule, u is sigmoid(beta) * (v - S^T k). For Mamba-2 it is dt * v, and the result gains skip * v.
    Neighbouring heads share their q and k, if those have fewer.
    """

    key_dim: int
    a_log: Parameter
    dt_bias: Parameter
    skip: Parameter | None  # None for the delta rule

    @property
    def heads(self) -> int:
        return self.a_log.shape[0]

    @property
    def value_dim(self) -> int:
        return self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.inputs[0].width // self.key_dim

    @property
    def state_size(self) -> int:
        return self.heads * self.key_dim * (self.value_dim + -self.value_dim % STATE_ALIGNMENT)
