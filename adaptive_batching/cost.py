"""Learning how long work takes."""

from collections import OrderedDict

import numpy as np

SHARED_GAP = 0.5  # of the gap between a stream's tokens: what batches get, and steps give up, on a shared device
SHAPES = 96  # kinds of work remembered
REFIT_EVERY = 8


class CostModel:
    """seconds = fixed + the sum of rate * amount, over a few amounts such as rows or tokens.

    Observations are averaged by the magnitudes of their amounts, so a long run of one shape does not erase
    what was learned from the others. A common factor follows the machine as it speeds up or slows down.
    """

    def __init__(self, amounts: int) -> None:
        self._means: OrderedDict[tuple[int, ...], list[float]] = OrderedDict()
        self._fit = [0.0] * (1 + amounts)
        self._pace = 1.0
        self._seen = 0

    @property
    def fixed(self) -> float:
        return self._fit[0] * self._pace

    @property
    def rates(self) -> list[float]:
        return [rate * self._pace for rate in self._fit[1:]]

    @property
    def shapes(self) -> int:
        """With fewer than two, a fixed cost cannot be told from a rate, and all is put down to the first amount."""
        return len(self._means)

    def predict(self, *amounts: float) -> float:
        return self.fixed + sum(rate * amount for rate, amount in zip(self.rates, amounts, strict=True))

    def observe(self, seconds: float, *amounts: float) -> None:
        shape, seconds = tuple(int(amount).bit_length() for amount in amounts), max(seconds, 1e-9)
        known = self._means.pop(shape, None)
        if known:
            seconds = min(seconds, 3 * known[0])  # one pause is no trend
            self._pace *= min(2.0, max(0.5, seconds / self.predict(*amounts))) ** 0.2
        new = [seconds, *amounts]
        self._means[shape] = [0.7 * old + 0.3 * value for old, value in zip(known, new, strict=True)] if known else new
        if len(self._means) > SHAPES:
            self._means.popitem(last=False)
        self._seen += 1
        if not known or self._seen % REFIT_EVERY == 0:
            before = self.predict(*amounts)
            self._refit()
            if known:
                self._pace *= before / self.predict(*amounts)

    def _refit(self) -> None:
        """Least squares on the relative error, dropping any term that comes out negative."""
        table = np.array(list(self._means.values()), float)
        terms = np.column_stack([np.ones(len(table)), table[:, 1:]]) / table[:, :1]
        kept = [1, 0, *range(2, terms.shape[1])][: len(table)]
        while (solution := np.linalg.lstsq(terms[:, kept], np.ones(len(table)), rcond=None)[0]).min() < 0:
            del kept[int(solution.argmin())]
        fit = dict(zip(kept, solution.tolist(), strict=True))
        self._fit = [fit.get(term, 0.0) for term in range(terms.shape[1])]
        self._fit[0] = max(self._fit[0], 1e-9)
