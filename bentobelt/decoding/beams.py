"""Beam search, with transformers' scores and its rules for stopping."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bentobelt.decoding.logprobs import LOWEST, Logprob


@dataclass(frozen=True)
class BeamParams:
    width: int
    length_penalty: float = 1.0  # a finished beam's score is its logprob over its length to this power
    early_stopping: bool | Literal["never"] = False
    renormalizes: bool = False  # the logprobs, after the rules and the penalties

    def candidates(self, end_tokens: Collection[int]) -> int:
        """How many are looked at in each step, so that enough of them do not end."""
        return max(2, 1 + len(end_tokens)) * self.width


class Beam(NamedTuple):
    steps: tuple[Logprob, ...] = ()
    logprob: float = 0.0
    parent: int = 0  # its index among the beams of the step before


class BeamSearch:
    def __init__(self, params: BeamParams, end_tokens: Collection[int], max_tokens: int) -> None:
        self.beams = [Beam()]  # those that go on, the best first. None do once it is over
        self._params = params
        self._end_tokens = end_tokens
        self._max_tokens = max_tokens
        self._finished: list[tuple[float, Beam]] = []  # the best first

    @property
    def best(self) -> Beam | None:
        """None if every token was ruled out before any beam had ended."""
        return self._finished[0][1] if self._finished else None

    def advance(self, tops: Sequence[list[tuple[int, float]]]) -> None:
        """From each beam's likeliest next tokens, with their logprobs."""
        width = self._params.width
        options = [
            (beam.logprob + logprob, parent, token, logprob)
            for parent, (beam, top) in enumerate(zip(self.beams, tops, strict=True))
            for token, logprob in top
            if logprob > LOWEST
        ]
        options.sort(key=lambda option: -option[0])
        going_on: list[Beam] = []
        for rank, (total, parent, token, logprob) in enumerate(options[: self._params.candidates(self._end_tokens)]):
            beam = Beam((*self.beams[parent].steps, Logprob(token, logprob, tops[parent])), total, parent)
            if token not in self._end_tokens and len(beam.steps) < self._max_tokens:
                going_on.append(beam)
            elif rank < width:
                self._finished.append((self._score(total, len(beam.steps)), beam))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        self.beams = going_on[:width] if going_on and self._may_improve(going_on[0]) else []

    def _score(self, logprob: float, length: int) -> float:
        return float(logprob / length**self._params.length_penalty)

    def _may_improve(self, best: Beam) -> bool:
        params = self._params
        if len(self._finished) < params.width:
            return True
        if params.early_stopping is True:
            return False
        length = self._max_tokens if params.early_stopping == "never" and params.length_penalty > 0 else len(best.steps)
        return self._score(best.logprob, length) > self._finished[-1][0]
