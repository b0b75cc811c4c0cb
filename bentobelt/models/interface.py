"""What the engine needs of a model, whichever path it is on."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter
from bentobelt.lowrank import Update


class Decoder(Protocol):
    block_size: int
    shares_blocks: bool  # whether a block computed for one sequence can serve another

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        """Float32 logits for the spans' logit rows, in order. Running a span again, or from position 0, is allowed."""

    def forget(self, sequence: int) -> None:
        """The sequence has ended or was preempted."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        """From updates by the names of modules. Raises Unsupported if one does not fit the model."""


class Unsupported(Exception):
    """This path cannot run this model. The message says why."""


def check_update(module: str, update: Update, weight_shape: tuple[int, ...] | None) -> None:
    """`weight_shape` is that of the model's linear layer of this name, if it has one."""
    if weight_shape is None:
        raise Unsupported(f"it adapts {module}, but the model has no such linear layer")
    if update.shape != weight_shape:
        raise Unsupported(
            f"it is for another model: its {module} is {list(update.shape)}, and this model's is {list(weight_shape)}"
        )
