"""The log probabilities of tokens, and of their likeliest alternatives."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from bentobelt.kernels import transfers

LOWEST = -9999.0  # JSON has no infinity


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability, and the likeliest tokens with theirs, before any sampling setting is applied."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Scoring:
    """On their way to the host: from row i, the score of `tokens[i]` and the `top_counts[i]` best."""

    def __init__(self, distributions: Tensor, tokens: Tensor, top_counts: Sequence[int]) -> None:
        columns = tokens.long().clamp(min=0)  # NO_TOKEN fails its request later
        self._tokens = transfers.to_host(columns)
        self._own = transfers.to_host(distributions.gather(1, columns[:, None])[:, 0].clamp(min=LOWEST))
        self._tops = []
        for count in set(top_counts) - {0}:  # one call for each count, since the order of ties may depend on it
            rows = [row for row, each in enumerate(top_counts) if each == count]
            best = transfers.rows_of(distributions, rows).topk(min(count, distributions.shape[1]))
            self._tops.append((rows, transfers.to_host(best.indices), transfers.to_host(best.values.clamp(min=LOWEST))))

    def read(self) -> list[Logprob]:
        """Once the device has been waited for."""
        tops: list[list[tuple[int, float]]] = [[] for _ in range(len(self._tokens))]
        for rows, tokens, values in self._tops:
            for row, top_tokens, top_values in zip(rows, tokens.tolist(), values.tolist(), strict=True):
                tops[row] = list(zip(top_tokens, top_values, strict=True))
        return list(map(Logprob, self._tokens.tolist(), self._own.tolist(), tops))
