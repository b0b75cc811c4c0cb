"""The files of a model's vision tower."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from bentobelt.checkpoints.weights import Weights


@dataclass(frozen=True)
class VisionFiles:
    config: dict[str, Any]  # of the whole model
    preprocessing: dict[str, Any]  # of its image processor
    open_weights: Callable[[], AbstractContextManager[Weights]]
    fingerprint: Callable[[], str] = str  # of any file that is not among the text model's
    stored_bytes: int = 0  # of such a file
