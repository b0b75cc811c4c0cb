"""Sizing a GPU's KV cache from what is left once the largest step has run."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from adaptive_batching.tokens.drafts import MAX_DRAFTS
from adaptive_batching.tokens.limits import MAX_PROMPT_LOGITS
from bentobelt import machine
from bentobelt.errors import Unsupported
from bentobelt.graph.nodes import Slice, Value
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Span, StateSlots
from bentobelt.kernels.interface import DRAW, Capacity, Decoder, Sampler
from bentobelt.kernels.reference.products import WIDENED_WEIGHTS
from bentobelt.kernels.reference.sampling import SAMPLED_AT_ONCE
from bentobelt.loading import sizing
from bentobelt.loading.building import Built
from bentobelt.loading.options import LoadOptions
from bentobelt.loading.precision import Precision

COPIES_OF_A_STEP = 2  # the graphs hold memory of their own, and the allocator's blocks fragment
MAX_MORE_LOGITS = max(MAX_DRAFTS, MAX_PROMPT_LOGITS)  # rows, beyond one for each sequence. No step has both
MASK_WORD_BITS = 32
FLOAT_BYTES = torch.float32.itemsize
ROTATION_COPIES = 3
SAMPLING_COPIES = 7


def profiled_capacity(
    built: Built, planned: Capacity, sampler: Sampler, options: LoadOptions, kept_bytes: int = 0
) -> Capacity:
    """`kept_bytes` are to stay free."""
    token_bytes = options.draft.with_own(built.cache.token_bytes)
    try:
        peak = _peak_bytes(
            built.decoder(replace(planned, cache_tokens=0, state_slots=min(1, planned.state_slots))),
            sampler,
            planned,
            options.device,
        )
    except torch.OutOfMemoryError:
        raise Unsupported(
            f"a step of {planned.step_tokens} tokens does not fit beside its weights: lower step_tokens or max_running"
        ) from None
    spare_bytes = sizing.free_bytes(options.device) - COPIES_OF_A_STEP * peak - kept_bytes
    room = max(0, spare_bytes - sizing.fixed_bytes(built.cache, options)) // token_bytes
    if options.cache_tokens and options.cache_tokens > room:
        raise Unsupported(f"beside its weights and its largest step, kv_cache_tokens can be {room} at most")
    return sizing.capacity(built.cache, planned.context, options, spare_bytes, is_profiled=True)


def expected_bytes(programs: Sequence[Program], held: Precision, context: int, options: LoadOptions) -> int:
    """For a plan: the most that `profiled_capacity` will leave free, and the tables of RoPE."""
    rotaries = {each for program in programs for each in program.rotaries}
    tables = sum(each.dim for each in rotaries) * (context + options.step_tokens) * FLOAT_BYTES
    return tables + COPIES_OF_A_STEP * step_bytes(programs[0], held, options)


def step_bytes(program: Program, held: Precision, options: LoadOptions) -> int:
    """The peak of the largest step, from the values that are alive together."""
    logit_rows = min(options.step_tokens, options.sequences + MAX_MORE_LOGITS)
    copies = ROTATION_COPIES if held.rounding_bits else 1  # in float32, of an operation's input

    def count(value: Value) -> int:
        return value.width * (logit_rows if value in program.on_logit_rows else options.step_tokens)

    peak = 0
    alive: set[Value] = set()
    for value in program.values:
        if not isinstance(value, Slice):
            alive.add(value)
        temporary = copies * FLOAT_BYTES * max(map(count, value.inputs), default=0)
        peak = max(peak, sum(map(count, alive)) * held.dtype.itemsize + temporary)
        alive = {each for each in alive if program.last_readers.get(each) is not value}
    logits = count(program.values[-1])
    sampling = FLOAT_BYTES * (2 * logits + max(logits, SAMPLING_COPIES * min(logits, SAMPLED_AT_ONCE)))
    dequantized = WIDENED_WEIGHTS * held.dtype.itemsize if held.is_quantized else 0
    return max(peak + dequantized, sampling)


@torch.inference_mode()
def _peak_bytes(decoder: Decoder, sampler: Sampler, capacity: Capacity, device: torch.device) -> int:
    machine.empty_gpu_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    logits = decoder.forward(_largest_step(capacity, decoder))
    raw = logits.clone()  # as for logprobs, where penalties overwrite the logits
    draws = np.array([(1, 0.9, 0.01, 0.5, 0, 0)] * len(logits), DRAW)
    allow_all = np.full((1, math.ceil(logits.shape[1] / MASK_WORD_BITS)), -1, np.int32)
    sampler.sample(logits, draws, allow_all)
    sampler.likeliest(raw, 1).cpu()
    return torch.cuda.max_memory_reserved(device) - before


def _largest_step(capacity: Capacity, decoder: Decoder) -> list[Span]:
    """All of its tokens, at the end of the context, with all the logits that it can need. Every block is block 0."""
    tables = [[0] * math.ceil(capacity.context / decoder.block_size)] * len(decoder.windows)
    logits_left = capacity.sequences + MAX_MORE_LOGITS
    spans = []
    for first in range(0, capacity.step_tokens, capacity.context):
        count = min(capacity.context, capacity.step_tokens - first)
        spans.append(
            Span(-1, [0] * count, capacity.context - count, tables, min(count, logits_left), None, StateSlots(0))
        )
        logits_left -= spans[-1].logit_count
    return spans
