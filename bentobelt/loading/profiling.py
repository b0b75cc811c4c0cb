"""Sizing a GPU's KV cache from what is left once the largest step has run."""

import math
from dataclasses import replace

import numpy as np
import torch

from adaptive_batching.tokens.drafts import MAX_DRAFTS
from bentobelt.errors import Unsupported
from bentobelt.kernels.batch import Span, StateSlots
from bentobelt.kernels.interface import DRAW, Capacity, Decoder, Sampler
from bentobelt.loading import sizing
from bentobelt.loading.building import Built
from bentobelt.loading.options import LoadOptions

COPIES_OF_A_STEP = 2  # the graphs hold memory of their own, and the allocator's blocks fragment
MASK_WORD_BITS = 32


def profiled_capacity(
    built: Built, planned: Capacity, sampler: Sampler, options: LoadOptions, kept_bytes: int = 0
) -> Capacity:
    """`kept_bytes` are to stay free."""
    token_bytes = built.cache.token_bytes
    try:
        step_bytes = _peak_bytes(
            built.decoder(replace(planned, cache_tokens=0, state_slots=min(1, planned.state_slots))),
            sampler,
            planned,
            options.device,
        )
    except torch.OutOfMemoryError:
        raise Unsupported(
            f"a step of {planned.step_tokens} tokens does not fit beside its weights: lower step_tokens or max_running"
        ) from None
    spare_bytes = sizing.free_bytes(options.device) - COPIES_OF_A_STEP * step_bytes - kept_bytes
    room = max(0, spare_bytes - sizing.least_slots(options) * built.cache.state_bytes) // token_bytes
    if options.cache_tokens and options.cache_tokens > room:
        raise Unsupported(f"beside its weights and its largest step, kv_cache_tokens can be {room} at most")
    return sizing.capacity(built.cache, planned.context, options, spare_bytes, is_profiled=True)


@torch.inference_mode()
def _peak_bytes(decoder: Decoder, sampler: Sampler, capacity: Capacity, device: torch.device) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    logits = decoder.forward(_largest_step(capacity, decoder))
    distributions = logits.log_softmax(1)  # as for logprobs, which are held while the tokens are drawn
    draws = np.array([(1, 0.9, 0.01, 0.5, 0, 0)] * len(distributions), DRAW)
    allow_all = np.full((1, math.ceil(logits.shape[1] / MASK_WORD_BITS)), -1, np.int32)
    sampler.sample(logits, draws, allow_all).cpu()
    return torch.cuda.max_memory_reserved(device) - before


def _largest_step(capacity: Capacity, decoder: Decoder) -> list[Span]:
    """All of its tokens, at the end of the context, with all the logits that it can need. Every block is block 0."""
    tables = [[0] * math.ceil(capacity.context / decoder.block_size)] * len(decoder.windows)
    logits_left = capacity.sequences + MAX_DRAFTS
    spans = []
    for first in range(0, capacity.step_tokens, capacity.context):
        count = min(capacity.context, capacity.step_tokens - first)
        spans.append(
            Span(-1, [0] * count, capacity.context - count, tables, min(count, logits_left), None, StateSlots(0))
        )
        logits_left -= spans[-1].logit_count
    return spans
