"""Gemma 2: Gemma, with a norm on both sides of each block, sliding windows, and caps on scores and logits."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of, window_of
from bentobelt.families.gemma import norm
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    rotary = rotary_of(config, index)
    window = window_of(config, index)
    scale = config.query_pre_attn_scalar**-0.5
    return blocks.attention(config, queries, keys, values, name, rotary, window, scale, config.attn_logit_softcapping)


def model(config: Config, attention: llama.Block = attention) -> Value:
    x = blocks.embed(config, config.hidden_size**0.5)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        attended = attention(config, norm(config, x, f"{name}.input_layernorm"), f"{name}.self_attn", index)
        x = ops.add(x, norm(config, attended, f"{name}.post_attention_layernorm"))
        normed = norm(config, x, f"{name}.pre_feedforward_layernorm")
        fed = blocks.gated_mlp(config, normed, f"{name}.mlp", config.hidden_activation)
        x = ops.add(x, norm(config, fed, f"{name}.post_feedforward_layernorm"))
    return ops.softcap(blocks.head(config, norm(config, x, "model.norm")), config.final_logit_softcapping)
