"""Whether a model fits, how long its context is, and how much of the free memory goes to its KV cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bentobelt import machine
from bentobelt.kernels.interface import Capacity
from bentobelt.machine import in_words
from bentobelt.models.interface import Unsupported
from bentobelt.models.options import LoadOptions

DEFAULT_CONTEXT = 8192  # for models whose config states none
CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
BLOCK_MULTIPLE = 32  # of every backend's block size
GPU_SHARE = 0.8  # of the memory that the weights leave free
TRIED_GPU_SHARE = 0.9  # of what the largest step leaves too
CPU_SHARE = 0.5
CPU_TOKENS_PER_SEQUENCE = 1024
BITS_WITH_SCALES = {8: 8.05, 4: 4.8}  # for each weight, on average, under int8 and int4
MIN_SPARE_SHARE = 0.05  # of the weights' size, for a step's rows and the smallest KV cache


@dataclass(frozen=True)
class WeightCounts:
    layers: int
    tables: int  # the embedding and the head, which are never rounded to fewer than 8 bits

    def bytes_in(self, dtype: torch.dtype) -> int:
        return (self.layers + self.tables) * dtype.itemsize

    def bytes_rounded(self, bits: int) -> int:
        return int(self.layers * BITS_WITH_SCALES[bits] + self.tables * BITS_WITH_SCALES[8]) // 8


class Footprint(NamedTuple):
    """What a model will take, as far as can be told before it is loaded."""

    weight_bytes: int
    token_bytes: int | None  # in the KV cache
    context: int
    narrower: dict[str, int]  # `weight_bytes` under other values of the setting `dtype`, the most exact first


def free_bytes(device: torch.device) -> int:
    return machine.free_on(str(device))


def check_fit(footprint: Footprint, precision: str, device: torch.device) -> None:
    """In what is free now, which other programs may have taken since the ledger counted it."""
    weight_bytes = footprint.weight_bytes
    free = free_bytes(device)

    def fits(size: int) -> bool:
        return size * (1 + MIN_SPARE_SHARE) <= free

    if fits(weight_bytes):
        return
    problem = (
        f"its weights take {in_words(weight_bytes)} in {precision}, "
        f"which leaves no room for a KV cache in the {in_words(free)} free on {device}"
    )
    for dtype, size in footprint.narrower.items():
        if fits(size):
            raise Unsupported(f"{problem}: with --dtype {dtype} they would take {in_words(size)}")
    raise Unsupported(f"{problem}: take a smaller model, or a smaller GGUF file of it")


def capacity(
    context: int, options: LoadOptions, token_bytes: int, spare_bytes: int, is_tried: bool = False
) -> Capacity:
    """`spare_bytes` are what is free beside the weights, and if it `is_tried`, beside the largest step."""
    if options.context:
        context = min(context, options.context)
    tokens = options.cache_tokens or _affordable_tokens(options, context, token_bytes, spare_bytes, is_tried)
    tokens -= tokens % BLOCK_MULTIPLE
    if tokens < BLOCK_MULTIPLE:
        raise Unsupported("its weights leave no memory for a KV cache")
    int8_cache = options.cache_dtype == "int8"
    return Capacity(tokens, min(context, tokens), options.step_tokens, options.sequences, int8_cache)


def useful_tokens(options: LoadOptions, context: int) -> int:
    """No KV cache is made larger."""
    if options.device.type == "cuda":
        return 2 * options.sequences * context
    return max(context, CPU_TOKENS_PER_SEQUENCE * options.sequences)


def _affordable_tokens(options: LoadOptions, context: int, token_bytes: int, spare_bytes: int, is_tried: bool) -> int:
    if options.device.type == "cuda":
        room = (TRIED_GPU_SHARE if is_tried else GPU_SHARE) * options.memory_share * spare_bytes
    else:
        room = CPU_SHARE * spare_bytes
    if options.cache_bytes is not None:
        room = min(room, options.cache_bytes)
    return int(min(useful_tokens(options, context), room // token_bytes))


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


def _stated_context(config: Any) -> int:
    for name in CONTEXT_NAMES:
        size = getattr(config, name, None) or 0
        if size > 0:
            return int(size)
    return DEFAULT_CONTEXT
