"""What a small step costs. Its first rows are nearly free, since it has to wait for the weights anyway."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adaptive_batching.cost import CostModel, fit
from adaptive_batching.tokens.plan import Work

KNEES = np.geomspace(1, 512, 37)
SHARPNESS = 3  # of the bend from the one limit to the other


class Sparsity(NamedTuple):
    """Of a model with experts. Each further row brings experts of its own, so its first rows are far from free."""

    dense: int  # weights that every step reads
    routed: int  # those of all its experts
    share: float  # of those, for one row

    def growth(self, rows: Any) -> Any:
        """The weights that so many rows read if their experts are chosen evenly, over those of one row."""
        return (self.dense + self.routed * (1 - (1 - self.share) ** rows)) / (self.dense + self.routed * self.share)


@dataclass(frozen=True)
class Roofline:
    """It has no rate for logits. Until there have been drafts, that could not be told from a step's fixed cost."""

    knee: float  # rows whose arithmetic takes as long as reading the weights
    row_seconds: float
    pair_seconds: float
    sparsity: Sparsity | None = None

    @classmethod
    def fitted(cls, cost: CostModel, sparsity: Sparsity | None = None) -> "Roofline":
        """To the steps that `cost` has seen, which must be of two shapes at least."""
        seconds, amounts = cost.observed()
        tokens, pairs, _ = amounts.T
        unknowns = [0, 1][: len(seconds) - 1]  # the knee is one more
        by_error = {}
        for knee in KNEES.tolist():
            terms = np.column_stack([_paid_rows(tokens, knee, sparsity), pairs])
            rates = fit(terms, seconds, unknowns)
            error = float(np.square(terms @ rates / seconds - 1).sum())
            by_error[error] = cls(knee, float(rates[0]), float(rates[1]), sparsity)
        return by_error[min(by_error)]

    def seconds(self, work: Work) -> float:
        rows = float(_paid_rows(work.tokens, self.knee, self.sparsity))
        return self.row_seconds * rows + self.pair_seconds * work.attention_pairs


def _paid_rows(rows: Any, knee: float, sparsity: Sparsity | None) -> Any:
    """Roughly the larger of the two, for a number of rows or an array of them."""
    reading = knee * sparsity.growth(rows) if sparsity else knee
    return (rows**SHARPNESS + reading**SHARPNESS) ** (1 / SHARPNESS)
