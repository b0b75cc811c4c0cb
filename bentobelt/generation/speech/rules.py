"""Which tokens Whisper may write next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.kernels.transfers import to_device


@dataclass(frozen=True)
class OnlyThese:
    tokens: NDArray[np.int64]

    def apply(self, scores: Tensor, prompt: Sequence[int], output: Sequence[int]) -> None:
        tokens = to_device(self.tokens, scores.device)
        kept = scores[tokens]
        scores.fill_(-math.inf)
        scores[tokens] = kept


@dataclass(frozen=True)
class TranscriptRules:
    """With timestamps, each segment lies between two, which never go back."""

    suppressed: NDArray[np.int64]
    suppressed_first: NDArray[np.int64]
    end_token: int  # all text tokens are below it
    first_timestamp: int
    latest_start: int | None  # of the first segment, in timestamps. None for no timestamps

    def apply(self, scores: Tensor, prompt: Sequence[int], output: Sequence[int]) -> None:
        zero = self.first_timestamp
        scores.index_fill_(0, to_device(self.suppressed if output else self.suppressed_first, scores.device), -math.inf)
        scores[self.end_token + 1 : None if self.latest_start is None else zero] = -math.inf
        if self.latest_start is None:
            return
        if not output:
            scores[:zero] = scores[zero + self.latest_start + 1 :] = -math.inf
            return
        latest = next(token for token in reversed(output) if token >= zero)
        has_opened = output[-1] >= zero and (len(output) < 2 or output[-2] >= zero)
        has_closed = output[-1] >= zero and not has_opened
        if has_opened:
            scores[zero:] = -math.inf
            return
        if has_closed:
            scores[: self.end_token] = -math.inf
        scores[zero : latest + (not has_closed)] = -math.inf
        # If all the timestamps together are likelier than any other token, one of them must come.
        scores[:zero].masked_fill_(scores[zero:].logsumexp(0) > scores[:zero].max(), -math.inf)
