"""Learning how long work takes."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

SHARED_GAP = 0.5  # of the gap between a stream's tokens: what batches get, and steps give up, on a shared device
MAX_SHAPES = 96
REFIT_EVERY = 8  # observations
SMOOTHING = 0.3  # the weight of a new observation in its shape's mean
SHORTEST = 1e-9  # seconds, so that nothing is divided by zero
FIXED_TERM = 0  # of the fit. The rates follow it


class _Observation(NamedTuple):
    seconds: float
    amounts: tuple[float, ...]


class CostModel:
    """seconds = fixed + the sum of rate * amount, over a few amounts such as rows or tokens.

    Observations are averaged by *shape*, the magnitudes of their amounts, so a long run of one shape does not erase
    what was learned from the others. A common factor follows the machine as it speeds up or slows down.
    """

    def __init__(self, amounts: int) -> None:
        self._amounts = amounts
        self.reset()

    def reset(self) -> None:
        self._means: OrderedDict[tuple[int, ...], _Observation] = OrderedDict()  # least recently seen first
        self._fixed = 0.0
        self._rates = [0.0] * self._amounts
        self._slowdown = 1.0
        self._observations = 0

    @property
    def fixed(self) -> float:
        return self._fixed * self._slowdown

    @property
    def rates(self) -> list[float]:
        return [rate * self._slowdown for rate in self._rates]

    @property
    def shapes(self) -> int:
        """With fewer than two, a fixed cost cannot be told from a rate, and all is put down to the first amount."""
        return len(self._means)

    def observed(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean seconds of each shape, and its mean amounts in a row."""
        means = self._means.values()
        return np.array([mean.seconds for mean in means]), np.array([mean.amounts for mean in means], float)

    def predict(self, *amounts: float) -> float:
        return self.fixed + sum(rate * amount for rate, amount in zip(self.rates, amounts, strict=True))

    def observe(self, seconds: float, *amounts: float) -> None:
        self._observations += 1
        shape = tuple(int(amount).bit_length() for amount in amounts)
        observation = _Observation(max(seconds, SHORTEST), amounts)
        if shape in self._means:
            self._observe_again(shape, observation)
            return
        self._means[shape] = observation
        if len(self._means) > MAX_SHAPES:
            self._means.popitem(last=False)
        self._refit()

    def _observe_again(self, shape: tuple[int, ...], observation: _Observation) -> None:
        mean = self._means.pop(shape)
        amounts = observation.amounts
        seconds = min(observation.seconds, 3 * mean.seconds)  # one pause is no trend
        surprise = min(2.0, max(0.5, seconds / self.predict(*amounts)))
        self._slowdown *= surprise**0.2
        self._means[shape] = _Observation(_smooth(mean.seconds, seconds), tuple(map(_smooth, mean.amounts, amounts)))
        if self._observations % REFIT_EVERY == 0:
            before = self.predict(*amounts)
            self._refit()
            self._slowdown *= before / self.predict(*amounts)  # or a change of speed would count in both

    def _refit(self) -> None:
        seconds, amounts = self.observed()
        terms = np.column_stack([np.ones(len(seconds)), amounts])
        first_rate, *other_rates = range(FIXED_TERM + 1, terms.shape[1])
        unknowns = [first_rate, FIXED_TERM, *other_rates][: len(seconds)]  # no more than there are shapes
        fixed, *self._rates = fit(terms, seconds, unknowns).tolist()
        self._fixed = max(fixed, SHORTEST)


def fit(terms: np.ndarray, seconds: np.ndarray, unknowns: list[int]) -> np.ndarray:
    """A factor for each column of `terms`, by least squares on the relative error.

    It is zero for those that are not among the `unknowns`, and for any that would be negative.
    """
    relative_terms = terms / seconds[:, None]
    kept = list(unknowns)
    while True:
        solution = np.linalg.lstsq(relative_terms[:, kept], np.ones(len(seconds)), rcond=None)[0]
        if solution.min() >= 0:
            break
        del kept[int(solution.argmin())]
    factors = np.zeros(terms.shape[1])
    factors[kept] = solution
    return factors


def _smooth(mean: float, value: float) -> float:
    return (1 - SMOOTHING) * mean + SMOOTHING * value
