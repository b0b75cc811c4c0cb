"""The model families of the tuned path, and how a transformers config becomes a description."""

from dataclasses import dataclass
from typing import Any

from bentobelt.models.description import Description, LayerDescription, Rotary, Sizes
from bentobelt.models.interface import Unsupported


@dataclass(frozen=True)
class Family:
    """Where a family differs from Llama."""

    query_key_norm: bool = False
    every_layer_slides: bool = False  # else only those that `layer_types` names do
    rotary_flags: str | None = None  # the config's list that says of each layer whether it rotates; else all do


FAMILIES = {  # by `model_type`
    "llama": Family(),
    "mistral": Family(every_layer_slides=True),
    "qwen2": Family(),
    "qwen3": Family(query_key_norm=True),
    "smollm3": Family(rotary_flags="no_rope_layers"),  # despite its name, 1 is for a layer that rotates
}


def check(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise Unsupported("it is not of the Llama family")
    if getattr(config, "quantization_config", None):
        raise Unsupported("its weights are quantized")
    if config.hidden_act != "silu":
        raise Unsupported(f"its activation is {config.hidden_act}")


def describe(config: Any) -> Description:
    """Raises Unsupported for a model that the tuned path cannot run."""
    check(config)
    family = FAMILIES[config.model_type]
    sizes = read_sizes(config)
    return Description(
        sizes=sizes,
        layers=tuple(_layer(config, family, index) for index in range(sizes.layers)),
        norm_eps=config.rms_norm_eps,
        query_key_norm=family.query_key_norm,
        rotary=_rotary(config, sizes.head_dim),
    )


def read_sizes(config: Any) -> Sizes:
    return Sizes(
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocabulary=config.vocab_size,
        tied_head=bool(config.tie_word_embeddings),
    )


def _layer(config: Any, family: Family, index: int) -> LayerDescription:
    layer_types = getattr(config, "layer_types", None)
    window = 0
    if family.every_layer_slides or (layer_types and layer_types[index] == "sliding_attention"):
        window = config.sliding_window or 0
    rotates = True
    if family.rotary_flags:
        rotates = bool(getattr(config, family.rotary_flags)[index])
    return LayerDescription(window, rotates)


def _rotary(config: Any, head_dim: int) -> Rotary:
    rope_type = config.rope_parameters.get("rope_type", "default")
    if rope_type == "default":
        rotary = Rotary.unscaled(config.rope_parameters["rope_theta"], head_dim)
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config)
        rotary = Rotary(tuple(frequencies.tolist()), attention_factor)
    if 2 * len(rotary.frequencies) != head_dim:
        raise Unsupported("it rotates only a part of each head")
    return rotary
