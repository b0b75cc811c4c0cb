"""What the engine needs of a model, whichever path it is on."""

from collections.abc import Sequence
from typing import Protocol

import torch

from bentobelt.kernels.batch import Span


class Decoder(Protocol):
    block_size: int
    shares_blocks: bool  # whether a block computed for one sequence can serve another

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        """Float32 logits for the spans' logit rows, in order. Running a span again, or from position 0, is allowed."""

    def forget(self, sequence: int) -> None:
        """The sequence has ended or was preempted."""


class Unsupported(Exception):
    """This path cannot run this model. The message says why."""
