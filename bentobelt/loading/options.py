"""What the caller decides about how a model is loaded."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

CPU = torch.device("cpu")


class DraftSize(NamedTuple):
    """Of a draft model, whose KV cache holds as many tokens as the model's."""

    fixed_bytes: int
    token_bytes: int | None  # None if that is not known before it is loaded. It is then taken to be the model's

    def with_own(self, token_bytes: int) -> int:
        return token_bytes + (token_bytes if self.token_bytes is None else self.token_bytes)


NO_DRAFT = DraftSize(0, 0)


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device = CPU
    dtype: str = "auto"
    threads: int = 1
    trust_remote_code: bool = False
    cache_tokens: int | None = None
    state_slots: int | None = None
    context: int | None = None
    step_tokens: int = 512
    sequences: int = 64
    image_tokens: int = 0  # the most for one image. With 0, no vision tower is loaded
    draft_head: bool = False  # whether one that the model has is loaded
    cache_dtype: str = "auto"  # or "int8"
    frees_windows: bool = True  # not beside a draft model, which needs the model's blocks for all of a text
    draft: DraftSize = NO_DRAFT  # that room is left for
    cpu_layers: int | None = None  # whose weights stay in RAM beside a GPU. By default as few as must
    cache_bytes: int | None = None  # the most that its KV cache may take, unless `cache_tokens` is given
