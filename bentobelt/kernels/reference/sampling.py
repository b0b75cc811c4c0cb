"""Drawing tokens where the logits are, with one copy to the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.kernels.interface import DRAW, NO_TOKEN
from bentobelt.kernels.transfers import to_device

SAMPLED_AT_ONCE = 2**24  # logits, of which it makes several copies
WORD_BITS = 32
ALLOW_ALL = -1  # a word of a mask, with every bit set
FIELDS = list(DRAW.names or ())  # each is one word


@dataclass(frozen=True)
class _Draws:
    """The fields of DRAW on the device, each [rows, 1], and the masks."""

    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor
    top_k: Tensor
    mask: Tensor
    mask_words: Tensor  # every mask's, end to end


class TorchSampler:
    """Which work is needed is decided from the host's copy of the draws, so that it never waits for the device."""

    def sample(self, logits: Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> Tensor:
        rows = max(1, SAMPLED_AT_ONCE // logits.shape[1])
        parts = [slice(first, first + rows) for first in range(0, len(logits), rows)]
        tokens = [self._sample(logits[part], draws[part], masks) for part in parts]
        return torch.cat(tokens) if len(tokens) > 1 else tokens[0]

    def _sample(self, logits: Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> Tensor:
        on_device = _send(draws, masks, logits.device)
        usable = (logits < torch.inf).all(1)
        if len(masks):
            logits = _apply_masks(logits, on_device.mask, on_device.mask_words.view(len(masks), -1))
        top, tokens = logits.max(1, keepdim=True)
        usable &= top[:, 0] > -torch.inf

        sampled = draws[draws["temperature"] > 0]
        if sampled.size:
            temperature = on_device.temperature
            weights = ((logits - top) / temperature.masked_fill(temperature == 0, 1)).exp()
            candidates = _candidate_count(sampled, vocabulary=logits.shape[1])
            if candidates:
                top_k = on_device.top_k if sampled["top_k"].any() else None
                weights = self.keep_top(weights, top_k, on_device.top_p, candidates)
            weights = weights.masked_fill(weights < on_device.min_p, 0)
            found, drawn = _invert_cdf(weights, on_device.uniform)
            tokens = torch.where(found & (temperature > 0), drawn, tokens)
        return torch.where(usable, tokens[:, 0], NO_TOKEN)

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        best = logits.topk(count)
        log_total = (logits - best.values[:, :1]).exp_().sum(1, keepdim=True).log_()
        return torch.cat([log_total, best.values, best.indices.float()], 1)

    def keep_top(self, weights: Tensor, top_k: Tensor | None, top_p: Tensor, candidates: int) -> Tensor:
        """Zeroes the other weights. All that are kept are among each row's `candidates` best."""
        best = weights.topk(candidates).values
        if top_k is not None:
            top_k_cut_off = best.gather(1, top_k.clamp(1, candidates) - 1).masked_fill(top_k == 0, 0)
            weights = weights.masked_fill(weights < top_k_cut_off, 0)
        short_of_top_p = best.cumsum(1) < top_p * weights.sum(1, keepdim=True)
        last_kept = short_of_top_p.sum(1, keepdim=True).clamp(max=candidates - 1)
        top_p_cut_off = best.gather(1, last_kept).masked_fill(top_p >= 1, 0)
        return weights.masked_fill(weights < top_p_cut_off, 0)


def _send(draws: NDArray[np.void], masks: NDArray[np.int32], device: torch.device) -> _Draws:
    draw_words = draws.view(np.int32)
    words = to_device(np.concatenate([draw_words, masks.ravel()]), device)
    table = words[: len(draw_words)].view(len(draws), len(FIELDS))
    columns = dict(zip(FIELDS, table.split(1, dim=1), strict=True))
    return _Draws(
        temperature=columns["temperature"].view(torch.float32),
        top_p=columns["top_p"].view(torch.float32),
        min_p=columns["min_p"].view(torch.float32),
        uniform=columns["uniform"].view(torch.float32),
        top_k=columns["top_k"].long(),
        mask=columns["mask"].long(),
        mask_words=words[len(draw_words) :],
    )


def _apply_masks(logits: Tensor, mask: Tensor, masks: Tensor) -> Tensor:
    words = masks[mask[:, 0].clamp(min=0)].masked_fill(mask < 0, ALLOW_ALL)
    shifts = torch.arange(WORD_BITS, dtype=torch.int32, device=logits.device)
    bits = (words[:, :, None] >> shifts) & 1
    allowed = bits.flatten(1)[:, : logits.shape[1]]
    return logits.masked_fill(allowed == 0, -torch.inf)


def _candidate_count(draws: NDArray[np.void], vocabulary: int) -> int:
    """How many of each row's best tokens must be sorted to apply top_k and top_p; 0 if no row has either."""
    filtered = draws[(draws["top_k"] > 0) | (draws["top_p"] < 1)]
    if not filtered.size:
        return 0
    if filtered["top_k"].all():
        return min(vocabulary, int(filtered["top_k"].max()))
    return vocabulary


def _invert_cdf(weights: Tensor, uniform: Tensor) -> torch.return_types.max:
    """For each row, whether its running sum passes `uniform` of its total, and at which token it first does."""
    running = weights.cumsum(1)
    # A parallel scan can rise by rounding at a token of no weight, which must still never be drawn.
    passed = (running > uniform * running[:, -1:]) & (weights > 0)
    return passed.max(1, keepdim=True)
