"""How a model is to be run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    path: Literal["tuned", "paged", "plain"]
    reason: str
    feed: str | None = None  # on the plain path; None if it is still to be tried on the real model
    against_products: str | None = None  # why its modules cannot run on our products, if they cannot
    by_chance: bool = False  # another try may give another verdict
