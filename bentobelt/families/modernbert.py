"""ModernBERT: an encoder with RoPE, a norm before each block, a gated MLP, and windows in most layers."""

from bentobelt.families.config import Config, activation_named, rotary_of, window_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    dim = x.width // config.num_attention_heads
    queries, keys, values = ops.split(ops.linear(x, f"{name}.Wqkv", 3 * x.width), [x.width] * 3)
    queries, keys = (ops.rope(each, dim, rotary_of(config, index)) for each in (queries, keys))
    reach = window_of(config, index)
    attended = ops.attend_within(queries, keys, values, dim, window=reach and reach + 1)
    return ops.linear(attended, f"{name}.Wo", x.width)


def mlp(config: Config, x: Value, name: str) -> Value:
    width = config.intermediate_size
    gate, up = ops.split(ops.linear(x, f"{name}.Wi", 2 * width), [width] * 2)
    gated = ops.mul(ops.activation(gate, activation_named(config.hidden_activation)), up)
    return ops.linear(gated, f"{name}.Wo", x.width)


def model(config: Config) -> Value:
    x = ops.embed("model.embeddings.tok_embeddings", config.vocab_size, config.hidden_size)
    x = ops.layer_norm(x, "model.embeddings.norm", config.norm_eps)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        normed = ops.layer_norm(x, f"{name}.attn_norm", config.norm_eps) if index else x
        x = ops.add(x, attention(config, normed, f"{name}.attn", index))
        x = ops.add(x, mlp(config, ops.layer_norm(x, f"{name}.mlp_norm", config.norm_eps), f"{name}.mlp"))
    return ops.layer_norm(x, "model.final_norm", config.norm_eps)
