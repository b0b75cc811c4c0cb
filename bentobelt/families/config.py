"""Reading what transformers' configs all spell in the same way."""

from typing import Any, TypeAlias

import torch

from bentobelt.errors import Unsupported
from bentobelt.graph.nodes import Activation, Rotary

Config: TypeAlias = Any  # transformers' own object, with its defaults filled in

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "swish": "silu",
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise Unsupported(f"its activation is {name}")
    return ACTIVATIONS[name]


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def window_of(config: Config, index: int) -> int | None:
    """Of a layer, if `layer_types` says that it slides. Without those, all layers have any window that there is."""
    layer_types = getattr(config, "layer_types", None)
    slides = not layer_types or layer_types[index] == "sliding_attention"
    return getattr(config, "sliding_window", None) if slides else None


def rotary_of(config: Config, index: int, partial: bool = False) -> Rotary:
    """Of a layer, with any scaling such as YaRN. `partial` says that the family heeds `partial_rotary_factor`."""
    parameters = config.rope_parameters
    layer_type = config.layer_types[index] if getattr(config, "layer_types", None) else None
    if layer_type in parameters:
        parameters = parameters[layer_type]
    else:  # one set of parameters serves all layers
        layer_type = None
    dim = int(head_dim(config) * (parameters.get("partial_rotary_factor", 1.0) if partial else 1))
    rope_type = parameters.get("rope_type", "default")
    if rope_type == "default":
        return Rotary(tuple((1.0 / parameters["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)).tolist()))
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    if 2 * len(frequencies) != dim:
        raise Unsupported(f"its rotary embedding is for {2 * len(frequencies)} dims, in heads of {head_dim(config)}")
    return Rotary(tuple(frequencies.tolist()), float(attention_factor))
