"""All that the tuned path knows of a model, apart from its weights."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch

from bentobelt.kernels.interface import Activation


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied_head: bool  # whether the embedding's table also gives the logits

    @property
    def layer_weights(self) -> int:
        """How many numbers are in the matrices of all the layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        mlp = 3 * self.intermediate
        return self.layers * (attention + mlp) * self.hidden

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def weights(self) -> int:
        tables = 1 if self.tied_head else 2
        return self.layer_weights + tables * self.head_weights

    @property
    def cached_per_token(self) -> int:
        """How many numbers are in one token's keys and values."""
        return 2 * self.layers * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # float32 values, one for each pair of the dims that are rotated
    attention_factor: float = 1.0  # multiplies the cosines and sines

    @classmethod
    def unscaled(cls, theta: float, dim: int) -> "Rotary":
        frequencies = 1.0 / theta ** (torch.arange(0, dim, 2).float() / dim)
        return cls(tuple(frequencies.tolist()))

    @property
    def dim(self) -> int:
        """This many of a head's first dims are rotated."""
        return 2 * len(self.frequencies)

    def table(self, context: int) -> torch.Tensor:
        """[context, dim]: cosines, then sines, from the same float32 angles as transformers takes."""
        angles = torch.outer(torch.arange(context).float(), torch.tensor(self.frequencies, dtype=torch.float32))
        table = angles.new_empty(context, self.dim)
        cosines, sines = table.chunk(2, 1)
        cosines.copy_(angles.cos())
        sines.copy_(angles.sin_())
        return table.mul_(self.attention_factor)


@dataclass(frozen=True)
class LayerDescription:
    window: int  # a token sees this many positions, its own included; 0 for all
    rotary: Rotary | None


@dataclass(frozen=True)
class Description:
    """A decoder with an RMS norm before its attention and another before its gated MLP. The defaults are Llama's."""

    sizes: Sizes
    layers: tuple[LayerDescription, ...]
    norm_eps: float
    attention_scale: float  # multiplies the scores
    activation: Activation = "silu"
    fused_weights: bool = False  # whether q, k and v are stored as one matrix, and gate and up as another
    query_key_norm: bool = False  # whether each head of the queries and keys is normed before it is rotated
    output_norms: bool = False  # whether the attention's and the MLP's outputs are normed too
    norm_offset: float = 0.0  # is added to every norm's weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies the attention's and the MLP's outputs
    logit_scale: float = 1.0
    attention_softcap: float = 0.0  # 0 for none
    logit_softcap: float = 0.0

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Description":
        """Raises ValueError for what `to_json` did not write."""
        try:
            fields = json.loads(text)
            fields["sizes"] = Sizes(**fields["sizes"])
            fields["layers"] = tuple(map(_layer_from_json, fields["layers"]))
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"this is no description of a model: {error!r}") from error


def _layer_from_json(fields: dict[str, Any]) -> LayerDescription:
    rotary = fields["rotary"]
    if rotary is not None:
        rotary = Rotary(tuple(rotary["frequencies"]), rotary["attention_factor"])
    return LayerDescription(fields["window"], rotary)
