"""Rules that rule tokens out by what has come before them, as transformers' logits processors do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Rules(Protocol):
    """They keep no state, so they hold for drafts and beams too. Logprobs are taken after them."""

    def apply(self, scores: "Tensor", prompt: Sequence[int], output: Sequence[int]) -> None:
        """To one row, in place."""


@dataclass(frozen=True)
class CheckpointRules:
    """Those of an encoder-decoder's generation_config.json."""

    end_tokens: Sequence[int]
    min_tokens: int  # before which it may not end
    no_repeat_ngram_size: int
    bad_words: Sequence[Sequence[int]]
    forced: dict[int, Sequence[int]]  # by index in the output, the only tokens that may come there

    def apply(self, scores: "Tensor", prompt: Sequence[int], output: Sequence[int]) -> None:
        if forced := self.forced.get(len(output)):
            scores.fill_(-math.inf)
            scores[list(forced)] = 0
            return
        tokens = [*prompt, *output]
        banned = [word[-1] for word in self.bad_words if _ends_with(tokens, word[:-1])]
        if len(output) < self.min_tokens:
            banned += self.end_tokens
        if size := self.no_repeat_ngram_size:
            last = tokens[len(tokens) + 1 - size :]
            banned += [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end + 1 - size : end] == last]
        if banned:
            scores[banned] = -math.inf


def _ends_with(tokens: list[int], ending: Sequence[int]) -> bool:
    return len(ending) <= len(tokens) and tokens[len(tokens) - len(ending) :] == list(ending)
