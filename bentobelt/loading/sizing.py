"""Whether a model fits, how long its context is, and how much of the free memory goes to its KV cache."""

import bisect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from adaptive_batching.tokens.cache.windows import most_pages
from bentobelt import machine
from bentobelt.errors import Unsupported
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.encoder_decoder import EncoderFacts
from bentobelt.loading.options import LoadOptions
from bentobelt.memory import CACHE_SHARES, Need

DEFAULT_CONTEXT = 8192  # for models whose config states none
CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
BLOCK_MULTIPLE = 32  # of every backend's block size
UNPROFILED_GPU_SHARE = 0.8  # of the memory that the weights leave free, if the largest step has not been measured
CPU_TOKENS_PER_SEQUENCE = 1024
MIN_SPARE_SHARE = 0.05  # of the weights' size, for a step's rows and the smallest KV cache
ENOUGH_TOKENS = 4096  # of KV cache, for which other models are unloaded
GUESSED_CACHE_SHARE = 0.25  # of the weights' size, in place of those, where a token's size is not yet known
MIN_STATE_SLOTS = 4  # for a running sequence, and a snapshot of its prompt and of its answer
ENOUGH_STATE_SLOTS = 12
STATE_SLOTS_PER_SEQUENCE = 4
ANY_SIZE = 2**60


class CacheSize(NamedTuple):
    token_bytes: int  # in every layer
    windows: tuple[int, ...] = (0,)
    state_bytes: int = 0  # of all its recurrent layers, in one slot

    @property
    def lasting_token_bytes(self) -> int:
        """In the layers that have no window."""
        return self.token_bytes * self.windows.count(0) // len(self.windows)

    def sequence_bytes(self, context: int) -> int:
        """What a long sequence holds beside those: its windows, and its recurrent state."""
        in_windows = sum(min(window, context) for window in self.windows)
        return self.token_bytes * in_windows // len(self.windows) + self.state_bytes

    def bytes_of(self, capacity: Capacity) -> int:
        return capacity.cache_tokens * self.token_bytes + capacity.state_slots * self.state_bytes

    def tokens_for(self, length: int, step_tokens: int) -> int:
        """The cache that one sequence needs, as tokens in every layer. With windows, that is fewer than its own."""
        pages = most_pages(length, self.windows, step_tokens, BLOCK_MULTIPLE)
        return math.ceil(pages / len(self.windows)) * BLOCK_MULTIPLE


def free_bytes(device: torch.device) -> int:
    return machine.free_on(str(device))


def need(
    weight_bytes: int, by_dtype: Mapping[str, int], cache: CacheSize | None, context: int, options: LoadOptions
) -> Need:
    """Before a model is loaded. `by_dtype` is `weight_bytes` at smaller dtypes."""
    least = int(weight_bytes * (1 + MIN_SPARE_SHARE))
    by_dtype = {dtype: int(size * (1 + MIN_SPARE_SHARE)) for dtype, size in by_dtype.items()}
    if cache is None:
        return Need(least, int(least * (1 + GUESSED_CACHE_SHARE)), ANY_SIZE, by_dtype).plus(options.draft.fixed_bytes)
    enough = options.cache_tokens or cache.tokens_for(min(context, ENOUGH_TOKENS), options.step_tokens)
    most = options.cache_tokens or _useful_tokens(cache, context, options)
    token_bytes = options.draft.with_own(cache.token_bytes)
    enough_bytes = enough * token_bytes + _further_slots(ENOUGH_STATE_SLOTS, options) * cache.state_bytes
    most_bytes = most * token_bytes + _further_slots(_useful_slots(options), options) * cache.state_bytes
    need = Need(least, least + enough_bytes, least + most_bytes, by_dtype)
    return need.plus(fixed_bytes(cache, options))


def fixed_bytes(cache: CacheSize, options: LoadOptions) -> int:
    """Of the recurrent states that it cannot do without, and of a draft model that is to follow."""
    return least_slots(options) * cache.state_bytes + options.draft.fixed_bytes


def room_for(tokens: int, cache: CacheSize, options: LoadOptions) -> int:
    """The spare bytes, beside the fixed ones, of which `capacity` makes a cache of so many tokens."""
    halved = bool(cache.state_bytes and _further_slots(_useful_slots(options), options) and not options.cache_tokens)
    return math.ceil(
        tokens * options.draft.with_own(cache.token_bytes) * (1 + halved) / CACHE_SHARES[options.device.type]
    )


def capacity(
    cache: CacheSize, context: int, options: LoadOptions, spare_bytes: int, is_profiled: bool = False
) -> Capacity:
    """`spare_bytes` are what is free beside the weights, and if it `is_profiled`, beside the largest step."""
    is_guessed = options.device.type == "cuda" and not is_profiled
    slots = least_slots(options) if cache.state_bytes else 0
    fixed = fixed_bytes(cache, options)
    token_bytes = options.draft.with_own(cache.token_bytes)
    room = (spare_bytes - fixed) * (UNPROFILED_GPU_SHARE if is_guessed else CACHE_SHARES[options.device.type])
    if options.cache_bytes is not None:
        room = min(room, options.cache_bytes - fixed)
    useful = options.cache_tokens or _useful_tokens(cache, context, options)
    if slots:  # further ones get all that the keys and values leave, or half of the room if those can do with less
        for_slots = max(0 if options.cache_tokens else room / 2, room - useful * token_bytes)
        further = min(int(max(0, for_slots) // cache.state_bytes), _further_slots(_useful_slots(options), options))
        slots += further
        room -= further * cache.state_bytes
    tokens = options.cache_tokens or int(min(useful, room // token_bytes))
    tokens -= tokens % BLOCK_MULTIPLE
    if tokens < BLOCK_MULTIPLE:
        raise Unsupported("its weights leave no memory for a KV cache")
    lengths = range(1, context + 1)
    longest = bisect.bisect_right(lengths, tokens, key=lambda length: cache.tokens_for(length, options.step_tokens))
    int8_cache = options.cache_dtype == "int8"
    return Capacity(tokens, longest, options.step_tokens, options.sequences, int8_cache, options.frees_windows, slots)


def least_slots(options: LoadOptions) -> int:
    return options.state_slots or MIN_STATE_SLOTS


def _further_slots(wanted: int, options: LoadOptions) -> int:
    return 0 if options.state_slots else wanted - MIN_STATE_SLOTS


def _useful_slots(options: LoadOptions) -> int:
    return STATE_SLOTS_PER_SEQUENCE * max(options.sequences, ENOUGH_STATE_SLOTS // STATE_SLOTS_PER_SEQUENCE)


def _useful_tokens(cache: CacheSize, context: int, options: LoadOptions) -> int:
    """No KV cache is made larger."""
    whole = cache.tokens_for(context, options.step_tokens)
    if options.device.type == "cuda":
        return 2 * options.sequences * whole
    return max(whole, CPU_TOKENS_PER_SEQUENCE * options.sequences)


def context(config: Any) -> int:
    """The most tokens that a model with this text config can be given."""
    stated = _stated_context(config)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "longrope":  # past this, its frequencies change, and all that is cached goes stale
        return int(min(stated, original))
    if rope.get("rope_type") == "yarn":  # a model's card tells its users to add the factor, and to change nothing else
        factor = rope.get("factor") or 1
        return int(max(stated, original * factor))
    return stated


def source_positions(length: int) -> int:
    """The most of a context that an encoder's input takes."""
    return math.ceil(length / BLOCK_MULTIPLE) * BLOCK_MULTIPLE


def whole_context(encoder: EncoderFacts) -> int:
    return source_positions(encoder.longest_source) + encoder.longest_output


def _stated_context(config: Any) -> int:
    for name in CONTEXT_NAMES:
        size = getattr(config, name, None) or 0
        if size > 0:
            return int(size)
    return DEFAULT_CONTEXT
