"""The operations of a program. `ops` makes them, and `fusion` makes the forms that do several things at once."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import torch

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu"]


class Module(NamedTuple):
    """A checkpoint's matrix `{name}.weight`. It has a bias if the checkpoint has one."""

    name: str
    outputs: int
    inputs: int
    is_table: bool = False  # an embedding or a head, which are never rounded to fewer than 8 bits
    tied_to: "Module | None" = None  # which takes its place, unless the checkpoint holds another matrix for it


class Norm(NamedTuple):
    """It norms each `size` numbers apart, and multiplies them by (`{name}.weight` + offset) * scale."""

    name: str
    size: int
    eps: float
    offset: float = 0.0
    scale: float = 1.0


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]  # float32 values, one for each pair of the dims that are rotated
    attention_factor: float = 1.0  # multiplies the cosines and sines

    @property
    def dim(self) -> int:
        """This many of a head's first dims are rotated: dim i together with dim i + dim / 2."""
        return 2 * len(self.frequencies)

    def table(self, context: int) -> torch.Tensor:
        """[context, dim]: cosines, then sines, from the same float32 angles as transformers takes."""
        angles = torch.outer(torch.arange(context).float(), torch.tensor(self.frequencies, dtype=torch.float32))
        table = angles.new_empty(context, self.dim)
        cosines, sines = table.chunk(2, 1)
        cosines.copy_(angles.cos())
        sines.copy_(angles.sin_())
        return table.mul_(self.attention_factor)


class KVCache(NamedTuple):
    """What one layer keeps of each token."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int = 0  # a token sees this many positions, its own included, and earlier ones are freed. 0 for all


@dataclass(frozen=True, eq=False)
class Value:
    """A row of `width` numbers for each token. Its class says how it is computed from its `inputs`."""

    inputs: tuple["Value", ...] = field(repr=False)  # written out, they would double with each residual
    width: int


class Input(Value):
    """The states that an encoder's layer is given."""


class LogitRows(Value):
    """Only the rows of the tokens that need logits."""


class Multiply(Value):
    """Element by element."""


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
class Attend(Value):
    """Every row's key and value are stored before any row attends, so the sequences of a step may share new blocks."""

    cache: KVCache
    scale: float
    softcap: float
    norms: tuple[Norm, ...] = ()  # once fused: of each head of the queries, and of the keys
    rotary: Rotary | None = None  # once fused: it turns both, after those norms


@dataclass(frozen=True, eq=False)
class AttendWithin(Value):
    heads: int
    scale: float
