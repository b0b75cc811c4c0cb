"""Granite: Llama, with a multiplier on the embeddings, the scores, what each block adds, and the logits."""

from bentobelt.families import blocks
from bentobelt.families.config import Config, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    rotary = rotary_of(config, index)
    return blocks.attention(config, queries, keys, values, name, rotary, scale=config.attention_multiplier)


def model(config: Config) -> Value:
    x = blocks.embed(config, config.embedding_multiplier)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        normed = ops.rms_norm(x, f"{name}.input_layernorm", config.rms_norm_eps)
        x = ops.add(x, attention(config, normed, f"{name}.self_attn", index), config.residual_multiplier)
        normed = ops.rms_norm(x, f"{name}.post_attention_layernorm", config.rms_norm_eps)
        x = ops.add(x, blocks.gated_mlp(config, normed, f"{name}.mlp"), config.residual_multiplier)
    # The head is linear, so the logits' scale can go in before it.
    return blocks.head(config, ops.rms_norm(x, "model.norm", config.rms_norm_eps, scale=1 / config.logits_scaling))
