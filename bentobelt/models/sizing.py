"""How long a model's context is, and how much of the free memory goes to its KV cache."""

from typing import Any

import torch

from bentobelt import machine
from bentobelt.kernels.interface import Capacity
from bentobelt.models.interface import Unsupported
from bentobelt.models.options import LoadOptions

DEFAULT_CONTEXT = 8192  # for models whose config states none
CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
BLOCK_MULTIPLE = 32  # of every backend's block size
GPU_SHARE = 0.8  # of the memory that the weights leave free
CPU_SHARE = 0.5
CPU_TOKENS_PER_SEQUENCE = 1024


def capacity(config: Any, options: LoadOptions, token_bytes: int, weight_bytes: int = 0) -> Capacity:
    """`weight_bytes` are still to be allocated."""
    context = _context(config.get_text_config())
    if options.context:
        context = min(context, options.context)
    tokens = options.cache_tokens or _affordable_tokens(options, context, token_bytes, weight_bytes)
    tokens -= tokens % BLOCK_MULTIPLE
    if tokens < BLOCK_MULTIPLE:
        raise Unsupported("its weights leave no memory for a KV cache")
    int8_cache = options.cache_dtype == "int8"
    return Capacity(tokens, min(context, tokens), options.step_tokens, options.sequences, int8_cache)


def _affordable_tokens(options: LoadOptions, context: int, token_bytes: int, weight_bytes: int) -> int:
    if options.device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(options.device)
        room = GPU_SHARE * (free - weight_bytes)
        useful_tokens = 2 * options.sequences * context
    else:
        room = CPU_SHARE * (machine.free_memory() - weight_bytes)
        useful_tokens = max(context, CPU_TOKENS_PER_SEQUENCE * options.sequences)
    return int(min(useful_tokens, room // token_bytes))


def _context(config: Any) -> int:
    context = _stated_context(config)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or context
    if rope.get("rope_type") == "longrope":  # past this, its frequencies change, and all that is cached goes stale
        return int(min(context, original))
    if rope.get("rope_type") == "yarn":  # a model's card tells its users to add the factor, and to change nothing else
        factor = rope.get("factor") or 1
        return int(max(context, original * factor))
    return context


def _stated_context(config: Any) -> int:
    for name in CONTEXT_NAMES:
        size = getattr(config, name, None) or 0
        if size > 0:
            return int(size)
    return DEFAULT_CONTEXT
