"""Llama: an RMS norm before attention with RoPE, and another before a gated MLP."""

from collections.abc import Callable

from bentobelt.families import blocks
from bentobelt.families.config import Config, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value

Block = Callable[[Config, Value, str, int], Value]  # of the normed rows, with its name and its layer's index


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    return blocks.attention(config, *blocks.project_qkv(config, x, name), name, rotary_of(config, index))


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    return blocks.gated_mlp(config, x, name)


def layer(config: Config, x: Value, index: int, attention: Block, mlp: Block) -> Value:
    name = f"model.layers.{index}"
    normed = ops.rms_norm(x, f"{name}.input_layernorm", config.rms_norm_eps)
    x = ops.add(x, attention(config, normed, f"{name}.self_attn", index))
    normed = ops.rms_norm(x, f"{name}.post_attention_layernorm", config.rms_norm_eps)
    return ops.add(x, mlp(config, normed, f"{name}.mlp", index))


def model(config: Config, attention: Block = attention, mlp: Block = mlp) -> Value:
    """A family that differs only within its attention or its MLP passes its own."""
    x = blocks.embed(config)
    for index in range(config.num_hidden_layers):
        x = layer(config, x, index, attention, mlp)
    return blocks.head(config, ops.rms_norm(x, "model.norm", config.rms_norm_eps))
