"""Choosing each sequence's next token by its own settings."""

import copy
import math
import random
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.kernels.interface import DRAW, Sampler
from bentobelt.kernels.transfers import to_device

GREEDY_BELOW = 1e-5
FLOAT32_BITS = 24  # of precision, so that a uniform number stays below 1 as a float32
MAX_TOP_K = 2**30  # it must fit in an int32
NO_MASK = -1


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


class Masks(NamedTuple):
    """The tokens that grammars allow: `bitsets[i]` is for row `rows[i]` of the logits."""

    rows: Sequence[int]
    bitsets: NDArray[np.int32]


NO_MASKS = Masks((), np.zeros((0, 1), np.int32))


class _Draw(NamedTuple):
    """The fields of DRAW."""

    temperature: float
    top_p: float
    min_p: float
    uniform: float
    top_k: int
    mask: int


class _Uniforms:
    """A seed's random numbers, one for each position."""

    def __init__(self, seed: str | None) -> None:
        self._random = random.Random(seed)
        self._drawn = array("f")

    def at(self, position: int) -> float:
        while len(self._drawn) <= position:
            self._drawn.append(self._random.getrandbits(FLOAT32_BITS) / (1 << FLOAT32_BITS))
        return self._drawn[position]


class SamplingState:
    """One sequence's. Its random number depends on its seed and its position, and on nothing else."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self.params = params
        self.banned: Collection[int] = ()
        self.repeated = np.unique(prompt if params.repetition_penalty != 1 else [])  # the tokens that it penalizes
        self._fixed_biases = _as_arrays(params.logit_bias)
        self._counts: Counter[int] = Counter()
        self._uniforms = _Uniforms(params.seed)
        self._position = 0

    def after(self, token: int) -> "SamplingState":
        """As it would be once this token is recorded."""
        later = copy.copy(self)
        later._counts = self._counts.copy()
        later.record(token)
        return later

    def record(self, token: int) -> None:
        self._position += 1
        if self.params.repetition_penalty != 1 and token not in self.repeated:
            self.repeated = np.append(self.repeated, token)
        if self.params.presence_penalty or self.params.frequency_penalty:
            self._counts[token] += 1

    def draw(self, mask: int) -> _Draw:
        params = self.params
        temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
        uniform = self._uniforms.at(self._position)
        return _Draw(temperature, params.top_p, params.min_p, uniform, min(params.top_k, MAX_TOP_K), mask)

    @property
    def changes_logits(self) -> bool:
        return bool(len(self.repeated)) or self.has_biases

    @property
    def has_biases(self) -> bool:
        return bool(self.params.logit_bias or self._counts or self.banned)

    def biases(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """If it has any: tokens, each once, and what is added to their logits."""
        params = self.params
        parts = [self._fixed_biases] if params.logit_bias else []
        if self._counts:
            tokens, counts = _as_arrays(self._counts)
            parts.append((tokens, -params.presence_penalty - params.frequency_penalty * counts))
        if self.banned:
            parts.append(_as_arrays(dict.fromkeys(self.banned, -math.inf)))
        if len(parts) == 1:
            return parts[0]
        tokens, biases = map(np.concatenate, zip(*parts, strict=True))
        distinct, places = np.unique(tokens, return_inverse=True)
        return distinct, np.bincount(places, biases).astype(np.float32)


def sample(sampler: Sampler, logits: Tensor, states: Sequence[SamplingState], masks: Masks) -> Tensor:
    """A token for each row, or NO_TOKEN, where the logits are. Penalties overwrite the logits."""
    _penalize_repeats(logits, states)
    _add_biases(logits, states)
    mask_of_row = {row: index for index, row in enumerate(masks.rows)}
    draws = [state.draw(mask_of_row.get(row, NO_MASK)) for row, state in enumerate(states)]
    return sampler.sample(logits, np.array(draws, DRAW), masks.bitsets)


def _penalize_repeats(logits: Tensor, states: Sequence[SamplingState]) -> None:
    counts = [len(state.repeated) for state in states]
    if not any(counts):
        return
    rows = np.repeat(range(len(states)), counts)
    tokens = np.concatenate([state.repeated for state in states])
    penalties = np.repeat([state.params.repetition_penalty for state in states], counts)
    entries = np.column_stack([rows, tokens, penalties])
    _update(logits, entries, lambda values, factors: torch.where(values > 0, values / factors, values * factors))


def _add_biases(logits: Tensor, states: Sequence[SamplingState]) -> None:
    by_row = {row: state.biases() for row, state in enumerate(states) if state.has_biases}
    if by_row:
        rows = np.repeat(list(by_row), [len(tokens) for tokens, _ in by_row.values()])
        columns = map(np.concatenate, zip(*by_row.values(), strict=True))
        _update(logits, np.column_stack([rows, *columns]), lambda values, biases: values + biases)


def _as_arrays(by_token: Mapping[int, float]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    return np.fromiter(by_token, np.int64, len(by_token)), np.fromiter(by_token.values(), np.float32, len(by_token))


def _update(logits: Tensor, entries: NDArray[Any], change: Callable[[Tensor, Tensor], Tensor]) -> None:
    """For entries of (row, token, value), a logit becomes change(logit, value). One table makes it one copy."""
    table = to_device(entries.astype(np.float32), logits.device)
    if logits.is_cpu:  # torch's indexing would wake its threads, which then spin beside the kernels' own
        places = tuple(entries[:, :2].astype(np.int64).T)
        logits.numpy()[places] = change(torch.from_numpy(logits.numpy()[places]), table[:, 2]).numpy()
    else:
        indices = table[:, :2].long().unbind(1)
        logits[indices] = change(logits[indices], table[:, 2])
