"""A file's rotary embedding, as the `rope_parameters` of a transformers config."""

import math
from collections.abc import Mapping
from typing import Any

from bentobelt.checkpoints.gguf.metadata import Metadata

DEFAULT_THETA = 10_000.0
# Tensors that divide the frequencies, with a number for each pair of a head's dims.
FACTORS = "rope_freqs.weight"
LONG_FACTORS = "rope_factors_long.weight"
SHORT_FACTORS = "rope_factors_short.weight"
FACTOR_TENSORS = (FACTORS, LONG_FACTORS, SHORT_FACTORS)

STILL = 1e20  # a factor from which a pair does not turn at all

LLAMA3_CONTEXT = 8192
LLAMA3_LOW = 1.0
LLAMA3_HIGH = 4.0


def rope_parameters(metadata: Metadata, context: int, factors: Mapping[str, list[float]]) -> dict[str, Any]:
    """`factors` are those of FACTOR_TENSORS that the file has."""
    theta = metadata.number("rope.freq_base", DEFAULT_THETA)
    kind = metadata.text("rope.scaling.type", "linear")
    stretch = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1))
    original = metadata.whole("rope.scaling.original_context_length", context, least=0) or context
    attention_factor = metadata.number("rope.scaling.attn_factor", 1)
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise metadata.refusal("rope.scaling.type")
    if kind == "none":
        stretch = 1
    if stretch < 1 or (factors and stretch != 1):
        raise metadata.refusal("rope.scaling.factor")

    if factors:
        scaling = _by_factors(factors, theta, context, original, attention_factor)
    elif kind == "longrope":
        raise ValueError(f"it lacks the tensor {LONG_FACTORS}")
    elif kind == "yarn":
        scaling = _yarn(metadata, stretch, original, attention_factor)
    elif attention_factor != 1:
        raise metadata.refusal("rope.scaling.attn_factor")
    elif stretch != 1:
        scaling = {"rope_type": "linear", "factor": stretch}
    else:
        scaling = {"rope_type": "default"}
    return {"rope_theta": theta, **scaling}


def proportional(metadata: Metadata, factors: list[float]) -> dict[str, Any]:
    """The first pairs turn as they would if the whole head did, and the rest are still."""
    turning = factors.count(1)
    if not turning or not all(factor >= STILL for factor in factors[turning:]):
        raise ValueError(f"its tensor {FACTORS} is not that of a proportional RoPE, which is not supported")
    theta = metadata.number("rope.freq_base", DEFAULT_THETA)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": turning / len(factors)}


def _yarn(metadata: Metadata, stretch: float, original: int, attention_factor: float) -> dict[str, Any]:
    if metadata.number("rope.scaling.yarn_ext_factor", 1) != 1:
        raise metadata.refusal("rope.scaling.yarn_ext_factor")
    growth = 0.1 * math.log(stretch)
    usual = (1 + growth) / (1 + growth * metadata.number("rope.scaling.yarn_log_multiplier", 0))
    # llama.cpp does not read this for these architectures. Its converter also fills it from a config's `attn_factor`,
    # which transformers does not read.
    metadata.ignore("rope.scaling.yarn_attn_factor")
    return {
        "rope_type": "yarn",
        "factor": stretch,
        "original_max_position_embeddings": original,
        "attention_factor": attention_factor * usual,
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": metadata.flag("rope.scaling.yarn_truncate", True),
    }


def _by_factors(
    factors: Mapping[str, list[float]], theta: float, context: int, original: int, attention_factor: float
) -> dict[str, Any]:
    for name, numbers in factors.items():
        if not all(0 < number < math.inf for number in numbers):
            raise ValueError(f"it is damaged: its tensor {name} has a number that is not positive")
    if factors.keys() == {LONG_FACTORS, SHORT_FACTORS}:
        return _longrope(factors[SHORT_FACTORS], factors[LONG_FACTORS], context, original, attention_factor)
    if factors.keys() != {FACTORS}:
        raise ValueError(f"its rotary factors are in {' and '.join(factors)}, which is not supported")
    if attention_factor == 1 and _are_of_llama3(factors[FACTORS], theta):
        return {
            "rope_type": "llama3",
            "factor": max(factors[FACTORS]),
            "low_freq_factor": LLAMA3_LOW,
            "high_freq_factor": LLAMA3_HIGH,
            "original_max_position_embeddings": LLAMA3_CONTEXT,
        }
    # No other type takes any factors. With the same at every length, nothing is left of LongRoPE's switch.
    return _longrope(factors[FACTORS], factors[FACTORS], context, context, attention_factor)


def _longrope(
    short: list[float], long: list[float], context: int, original: int, attention_factor: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": context / original,
        "original_max_position_embeddings": original,
        "attention_factor": attention_factor,
    }


def _are_of_llama3(factors: list[float], theta: float) -> bool:
    """Llama 3 stretches the pairs that turn seldom in its first context, and not those that turn often."""
    stretch = max(factors)
    for pair, factor in enumerate(factors):
        turns = LLAMA3_CONTEXT / (2 * math.pi * theta ** (pair / len(factors)))
        kept = min(1, max(0, (turns - LLAMA3_LOW) / (LLAMA3_HIGH - LLAMA3_LOW)))
        if not math.isclose(1 / factor, kept + (1 - kept) / stretch, rel_tol=1e-4):
            return False
    return True
