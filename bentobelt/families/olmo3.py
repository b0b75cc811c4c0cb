"""Olmo 3: a norm after each block instead of before it, and one of the whole row of queries, and of keys."""

from bentobelt.families import blocks
from bentobelt.families.config import Config, rotary_of, window_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    queries = ops.rms_norm(queries, f"{name}.q_norm", config.rms_norm_eps)
    keys = ops.rms_norm(keys, f"{name}.k_norm", config.rms_norm_eps)
    return blocks.attention(config, queries, keys, values, name, rotary_of(config, index), window_of(config, index))


def model(config: Config) -> Value:
    x = blocks.embed(config)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        attended = attention(config, x, f"{name}.self_attn", index)
        x = ops.add(x, ops.rms_norm(attended, f"{name}.post_attention_layernorm", config.rms_norm_eps))
        fed = blocks.gated_mlp(config, x, f"{name}.mlp")
        x = ops.add(x, ops.rms_norm(fed, f"{name}.post_feedforward_layernorm", config.rms_norm_eps))
    return blocks.head(config, ops.rms_norm(x, "model.norm", config.rms_norm_eps))
