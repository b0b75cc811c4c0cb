"""Choosing each sequence's next token by its own settings, and scoring tokens."""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from bentobelt.kernels.interface import DRAW, Sampler

GREEDY_BELOW = 1e-5
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: str | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log probability, and the likeliest tokens with theirs, before any sampling setting is applied."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class SamplingState:
    """One sequence's state. Its random number depends on its seed and its position, and on nothing else."""

    def __init__(self, settings: SamplingParams, prompt: Sequence[int]) -> None:
        self.settings = settings
        self.banned: Collection[int] = ()
        self.seen = np.unique(prompt if settings.repetition_penalty != 1 else [])
        self._counts: Counter[int] = Counter()
        self._random = random.Random(settings.seed)
        self._bits = self._random.getrandbits(24)

    def record(self, token: int) -> None:
        self._bits = self._random.getrandbits(24)
        if self.settings.repetition_penalty != 1 and token not in self.seen:
            self.seen = np.append(self.seen, token)
        if self.settings.presence_penalty or self.settings.frequency_penalty:
            self._counts[token] += 1

    def draw(self, mask: int) -> tuple[float, float, float, float, int, int]:
        settings = self.settings
        temperature = settings.temperature if settings.temperature >= GREEDY_BELOW else 0
        return temperature, settings.top_p, settings.min_p, self._bits / 2**24, min(settings.top_k, 2**30), mask

    def shifts(self) -> dict[int, float]:
        settings = self.settings
        shifts = dict(settings.logit_bias)
        for token, count in self._counts.items():
            shifts[token] = shifts.get(token, 0) - settings.presence_penalty - settings.frequency_penalty * count
        return shifts | dict.fromkeys(self.banned, -math.inf)


def sample(
    sampler: Sampler,
    logits: torch.Tensor,
    samplers: Sequence[SamplingState],
    masked: Sequence[int],
    masks: NDArray[np.int32],
) -> list[int]:
    """A token for each row, or NO_TOKEN. Row `masked[i]` is held to `masks[i]`. Penalties overwrite the logits."""
    if any(counts := [len(each.seen) for each in samplers]):
        rows, factors = np.repeat(
            [range(len(samplers)), [each.settings.repetition_penalty for each in samplers]], counts, 1
        )
        seen = np.concatenate([each.seen for each in samplers])
        places, penalties = _sparse(np.column_stack([rows, seen, factors]), logits.device)
        logits[places] = torch.where(logits[places] > 0, logits[places] / penalties, logits[places] * penalties)
    if shifted := [(row, *shift) for row, each in enumerate(samplers) for shift in each.shifts().items()]:
        places, shifts = _sparse(shifted, logits.device)
        logits[places] += shifts
    mask_of = {row: index for index, row in enumerate(masked)}
    return sampler.sample(
        logits, np.array([each.draw(mask_of.get(row, -1)) for row, each in enumerate(samplers)], DRAW), masks
    )


def score(logprobs: torch.Tensor, tokens: Sequence[int], counts: Sequence[int]) -> list[Logprob]:
    """Row i's score for `tokens[i]`, with its `counts[i]` likeliest tokens."""
    own = (
        logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
        .clamp(min=LOWEST_LOGPROB)[:, 0]
        .tolist()
    )
    tops: list[list[tuple[int, float]]] = [[] for _ in tokens]
    for count in set(counts) - {0}:  # one call for each count, since the order of ties may depend on it
        rows = [row for row, each in enumerate(counts) if each == count]
        values, indices = (logprobs if len(rows) == len(tokens) else logprobs[rows]).topk(min(count, logprobs.shape[1]))
        for row, best, worth in zip(rows, indices.tolist(), values.clamp(min=LOWEST_LOGPROB).tolist(), strict=True):
            tops[row] = list(zip(best, worth, strict=True))
    return [Logprob(*fields) for fields in zip(tokens, own, tops, strict=True)]


def _sparse(entries: ArrayLike, device: torch.device) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    table = torch.from_numpy(np.array(entries, np.float32)).to(device)
    return table[:, :2].long().unbind(1), table[:, 2]
