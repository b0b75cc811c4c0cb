"""Phi-3 and Phi-4: Llama, with q, k and v stored as one matrix, and gate and up as another."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, activation_named, head_dim, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    widths = [count * head_dim(config) for count in heads]
    queries, keys, values = ops.split(ops.linear(x, f"{name}.qkv_proj", sum(widths)), widths)
    rotary = rotary_of(config, index, partial=True)
    return blocks.attention(config, queries, keys, values, name, rotary, config.sliding_window)


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    width = config.intermediate_size
    gate, up = ops.split(ops.linear(x, f"{name}.gate_up_proj", 2 * width), [width, width])
    gated = ops.mul(ops.activation(gate, activation_named(config.hidden_act)), up)
    return ops.linear(gated, f"{name}.down_proj", config.hidden_size)


def model(config: Config) -> Value:
    return llama.model(config, attention, mlp)
