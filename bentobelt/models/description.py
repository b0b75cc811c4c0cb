"""All that the tuned path knows of a model, apart from its weights."""

from dataclasses import dataclass

import torch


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
class LayerDescription:
    window: int  # a token sees this many positions, its own included; 0 for all
    rotates: bool


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # float32 values, one for each pair of a head's dims
    attention_factor: float = 1.0  # multiplies the cosines and sines

    @classmethod
    def unscaled(cls, theta: float, head_dim: int) -> "Rotary":
        frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        return cls(tuple(frequencies.tolist()))

    def table(self, context: int) -> torch.Tensor:
        """[context, head_dim]: cosines, then sines, from the same float32 angles as transformers takes."""
        angles = torch.outer(torch.arange(context).float(), torch.tensor(self.frequencies, dtype=torch.float32))
        return torch.cat([angles.cos(), angles.sin()], 1) * self.attention_factor


@dataclass(frozen=True)
class Description:
    """A decoder with an RMS norm before its attention and another before its SwiGLU."""

    sizes: Sizes
    layers: tuple[LayerDescription, ...]
    norm_eps: float
    query_key_norm: bool  # whether each head of the queries and keys is normed before it is rotated
    rotary: Rotary
