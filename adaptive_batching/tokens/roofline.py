"""What a small step costs. Its first rows are nearly free, since it has to wait for the weights anyway."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptive_batching.cost import CostModel, fit
from adaptive_batching.tokens.plan import Work

KNEES = np.geomspace(1, 512, 37)
SHARPNESS = 3  # of the bend from the one limit to the other


@dataclass(frozen=True)
class Roofline:
    """It has no rate for logits. Until there have been drafts, that could not be told from a step's fixed cost."""

    knee: float  # rows whose arithmetic takes as long as reading the weights
    row_seconds: float
    pair_seconds: float

    @classmethod
    def fitted(cls, cost: CostModel) -> "Roofline":
        """To the steps that `cost` has seen, which must be of two shapes at least."""
        seconds, amounts = cost.observed()
        tokens, pairs, _ = amounts.T
        unknowns = [0, 1][: len(seconds) - 1]  # the knee is one more
        by_error = {}
        for knee in KNEES.tolist():
            terms = np.column_stack([_paid_rows(tokens, knee), pairs])
            rates = fit(terms, seconds, unknowns)
            error = float(np.square(terms @ rates / seconds - 1).sum())
            by_error[error] = cls(knee, *rates.tolist())
        return by_error[min(by_error)]

    def seconds(self, work: Work) -> float:
        return self.row_seconds * float(_paid_rows(work.tokens, self.knee)) + self.pair_seconds * work.attention_pairs


def _paid_rows(rows: Any, knee: float) -> Any:
    """Roughly the larger of the two, for a number of rows or an array of them."""
    return (rows**SHARPNESS + knee**SHARPNESS) ** (1 / SHARPNESS)
