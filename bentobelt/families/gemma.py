"""Gemma: Llama, with embeddings that are scaled by the root of their width, and norms that use 1 + their weight."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def norm(config: Config, x: Value, name: str, size: int = 0) -> Value:
    return ops.rms_norm(x, name, config.rms_norm_eps, size, offset=1.0)


def model(config: Config) -> Value:
    x = blocks.embed(config, config.hidden_size**0.5)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        x = ops.add(x, llama.attention(config, norm(config, x, f"{name}.input_layernorm"), f"{name}.self_attn", index))
        x = ops.add(x, blocks.gated_mlp(config, norm(config, x, f"{name}.post_attention_layernorm"), f"{name}.mlp"))
    return blocks.head(config, norm(config, x, "model.norm"))
