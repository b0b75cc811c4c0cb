"""The model families of the tuned path, and how a transformers config becomes a description."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bentobelt.kernels.interface import Activation
from bentobelt.models.description import Description, LayerDescription, Rotary, Sizes
from bentobelt.models.interface import Unsupported
from bentobelt.models.multimodal import text_config

ACTIVATIONS: dict[str, Activation] = {  # by transformers' names
    "silu": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def _qwen3(llama: Description, config: Any) -> Description:
    return replace(llama, query_key_norm=True)


def _gemma(llama: Description, config: Any) -> Description:
    return replace(llama, norm_offset=1.0, embedding_scale=config.hidden_size**0.5)


def _gemma2(llama: Description, config: Any) -> Description:
    return replace(
        _gemma(llama, config),
        output_norms=True,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_softcap=config.attn_logit_softcapping or 0.0,
        logit_softcap=config.final_logit_softcapping or 0.0,
    )


def _gemma3(llama: Description, config: Any) -> Description:
    return replace(_gemma2(llama, config), query_key_norm=True, attention_softcap=0.0)


def _phi3(llama: Description, config: Any) -> Description:
    return replace(llama, fused_weights=True)


def _granite(llama: Description, config: Any) -> Description:
    return replace(
        llama,
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


@dataclass(frozen=True)
class Family:
    """Where a family differs from Llama."""

    amend: Callable[[Description, Any], Description] | None = None  # what its config would describe if it were Llama's
    activation_field: str = "hidden_act"
    every_layer_slides: bool = False  # else only those that `layer_types` names do
    rotary_flags: str | None = None  # the config's list that says of each layer whether it rotates; else all do
    partial_rotary: bool = False  # whether it heeds `partial_rotary_factor`


FAMILIES = {  # by `model_type`
    "gemma": Family(_gemma),
    "gemma2": Family(_gemma2, activation_field="hidden_activation"),
    "gemma3_text": Family(_gemma3, activation_field="hidden_activation"),
    "granite": Family(_granite),
    "llama": Family(),
    "mistral": Family(every_layer_slides=True),
    "phi3": Family(_phi3, every_layer_slides=True, partial_rotary=True),
    "qwen2": Family(),
    "qwen3": Family(_qwen3),
    "smollm3": Family(rotary_flags="no_rope_layers"),  # despite its name, 1 is for a layer that rotates
}


def _check(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise Unsupported("it is of no family that the tuned path knows")
    activation = getattr(config, FAMILIES[config.model_type].activation_field)
    if activation not in ACTIVATIONS:
        raise Unsupported(f"its activation is {activation}")
    if getattr(config, "use_bidirectional_attention", False):
        raise Unsupported("its attention is not causal")


def describe(config: Any) -> Description:
    """Raises Unsupported for a model that the tuned path cannot run."""
    config = text_config(config)
    _check(config)
    family = FAMILIES[config.model_type]
    sizes = read_sizes(config)
    if sizes.heads % sizes.kv_heads:
        raise Unsupported(f"its {sizes.heads} heads cannot share {sizes.kv_heads} heads of keys and values")
    llama = Description(
        sizes=sizes,
        layers=tuple(_layer(config, family, index) for index in range(sizes.layers)),
        norm_eps=config.rms_norm_eps,
        attention_scale=sizes.head_dim**-0.5,
        activation=ACTIVATIONS[getattr(config, family.activation_field)],
    )
    return family.amend(llama, config) if family.amend else llama


def read_sizes(config: Any) -> Sizes:
    config = text_config(config)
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
    layer_type = layer_types[index] if layer_types else None
    window = 0
    if family.every_layer_slides or layer_type == "sliding_attention":
        window = config.sliding_window or 0
    if family.rotary_flags and not getattr(config, family.rotary_flags)[index]:
        return LayerDescription(window, rotary=None)
    return LayerDescription(window, _rotary(config, family, layer_type))


def _rotary(config: Any, family: Family, layer_type: str | None) -> Rotary:
    parameters = config.rope_parameters
    if layer_type in parameters:
        parameters = parameters[layer_type]
    else:  # one set of parameters serves all layers
        layer_type = None
    head_dim = read_sizes(config).head_dim
    dim = head_dim
    if family.partial_rotary:
        dim = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    rope_type = parameters.get("rope_type", "default")
    if rope_type == "default":
        rotary = Rotary.unscaled(parameters["rope_theta"], dim)
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
        rotary = Rotary(tuple(frequencies.tolist()), float(attention_factor))
    if rotary.dim != dim or not 0 < dim <= head_dim:
        raise Unsupported(f"its rotary embedding is for {rotary.dim} dims, in heads of {head_dim}")
    return rotary
