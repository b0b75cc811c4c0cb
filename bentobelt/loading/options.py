"""What the caller decides about how a model is loaded."""

from dataclasses import dataclass

import torch

CPU = torch.device("cpu")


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
    memory_share: float = 1.0  # of what it would take for its KV cache on a GPU, if another model is to follow
    cache_bytes: int | None = None  # the most that its KV cache may take, unless `cache_tokens` is given
