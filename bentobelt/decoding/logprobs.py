"""The log probabilities of tokens, and of their likeliest alternatives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bentobelt.kernels import transfers
from bentobelt.kernels.interface import Sampler

LOWEST = -9999.0  # JSON has no infinity


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability, and the likeliest tokens with theirs, before any sampling setting is applied."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Scoring:
    """On their way to the host: from row i of the logits, the logprob of `tokens[i]` and the `top_counts[i]` best.

    The rows that are `as_they_are` hold logprobs already, which need not sum to 1.
    """

    def __init__(
        self,
        sampler: Sampler,
        logits: Tensor,
        tokens: Tensor,
        top_counts: Sequence[int],
        as_they_are: Sequence[int] = (),
    ) -> None:
        columns = tokens.long().clamp(min=0)[:, None]  # NO_TOKEN fails its request later
        self._count = min(max([1, *top_counts]), logits.shape[1])
        self._top_counts = top_counts
        self._as_they_are = list(as_they_are)
        self._tokens = transfers.to_host(columns[:, 0])
        self._own = transfers.to_host(logits.gather(1, columns))
        self._likeliest = transfers.to_host(sampler.likeliest(logits, self._count))

    def read(self) -> list[Logprob]:
        """Once the device has been waited for."""
        log_total, best, best_tokens = np.split(self._likeliest.numpy(), [1, 1 + self._count], 1)
        logits = np.concatenate([self._own.numpy(), best], 1)
        with np.errstate(invalid="ignore"):  # in a row that allows nothing
            logprobs = logits - best[:, :1] - log_total
        logprobs[self._as_they_are] = logits[self._as_they_are]
        rows = zip(
            self._tokens.tolist(),
            logprobs.clip(min=LOWEST).tolist(),
            best_tokens.astype(np.int64).tolist(),
            self._top_counts,
            strict=True,
        )
        return [
            Logprob(token, own, list(zip(top[:count], theirs, strict=False)))
            for token, (own, *theirs), top, count in rows
        ]
