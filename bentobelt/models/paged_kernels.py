"""What the paged path asks of a device. It is apart from that path, which imports transformers."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from bentobelt.kernels.batch import Span
from bentobelt.kernels.pytorch.backend import AttentionOptions


class PagedCache(Protocol):
    @property
    def token_bytes(self) -> int: ...


class StepIndices(Protocol):
    @property
    def tokens(self) -> Tensor: ...

    @property
    def positions(self) -> Tensor: ...

    @property
    def logit_rows(self) -> Tensor: ...


class PagedKernels(Protocol):
    block_size: int

    @property
    def indices(self) -> StepIndices:
        """Of the step that has begun."""

    def begin(self, spans: Sequence[Span]) -> None: ...

    def cache(self, kv_heads: int, key_dim: int, value_dim: int) -> PagedCache: ...

    def store(self, keys: Tensor, values: Tensor, cache: Any) -> None:
        """Each is [rows, kv_heads, dim]."""

    def paged_attention(self, queries: Tensor, cache: Any, options: AttentionOptions) -> Tensor:
        """[rows, heads, dim] against the cache, to [rows, heads, the values' dim]."""
