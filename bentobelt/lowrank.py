"""A LoRA adapter between its files and a device. Its arrays are NumPy's, so that another process can be sent them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bentobelt.errors import Unsupported

MAX_RANK = 128


class Update(NamedTuple):
    """Adds x @ a.T @ b.T to a product's outputs, from `column` on."""

    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank], with the adapter's scale in it
    column: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weight that it adds to."""
        return len(self.b), self.a.shape[1]


@dataclass(frozen=True)
class AdapterWeights:
    updates: Mapping[str, Update]  # by the name of a module
    digest: bytes  # of all that it computes


def check_update(module: str, update: Update, weight_shape: tuple[int, ...] | None) -> None:
    """`weight_shape` is that of the model's linear layer of this name, if it has one."""
    if weight_shape is None:
        raise Unsupported(f"it adapts {module}, but the model has no such linear layer")
    if update.shape != weight_shape:
        raise Unsupported(
            f"it is for another model: its {module} is {list(update.shape)}, and this model's is {list(weight_shape)}"
        )
