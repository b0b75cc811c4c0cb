"""Granite: Llama, with a multiplier on the embeddings, the scores, what each block adds, and the logits."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, layer: str, index: int, rotates: bool = True) -> Value:
    name = f"{layer}.self_attn"
    queries, keys, values = blocks.project_qkv(config, x, name)
    rotary = rotary_of(config, index) if rotates else None
    return blocks.attention(config, queries, keys, values, name, rotary, scale=config.attention_multiplier)


def mlp(config: Config, x: Value, layer: str, index: int) -> Value:
    return blocks.gated_mlp(config, x, f"{layer}.mlp")


def model(config: Config, mixer: llama.Block = attention, mlp: llama.Block = mlp) -> Value:
    """Its blocks are given the name of their layer."""
    x = blocks.embed(config, config.embedding_multiplier)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        normed = ops.rms_norm(x, f"{name}.input_layernorm", config.rms_norm_eps)
        x = ops.add(x, mixer(config, normed, name, index), config.residual_multiplier)
        normed = ops.rms_norm(x, f"{name}.post_attention_layernorm", config.rms_norm_eps)
        x = ops.add(x, mlp(config, normed, name, index), config.residual_multiplier)
    # The head is linear, so the logits' scale can go in before it.
    return blocks.head(config, ops.rms_norm(x, "model.norm", config.rms_norm_eps, scale=1 / config.logits_scaling))
