"""Muse Glimmer: gated attention, with RoPE only in some layers, and a norm on both sides of each block."""

from bentobelt.families import blocks
from bentobelt.families.config import Config, head_dim, rotary_of, window_of
from bentobelt.families.gemma import norm
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    dim = head_dim(config)
    queries, keys, values = blocks.project_qkv(config, x, name)
    queries = ops.rms_norm(queries, None, config.rms_norm_eps, dim, scale=config.qk_scale_factor)
    keys = ops.rms_norm(keys, None, config.rms_norm_eps, dim)
    rotary = rotary_of(config, index) if config.layer_rope_theta[index] else None
    gate = ops.linear(x, f"{name}.gate_proj", queries.width)
    return blocks.attention(config, queries, keys, values, name, rotary, window_of(config, index), gate=gate)


def model(config: Config) -> Value:
    x = ops.rms_norm(blocks.embed(config), None, config.rms_norm_eps)
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        attended = attention(config, norm(config, x, f"{name}.input_layernorm"), f"{name}.self_attn", index)
        x = ops.add(x, ops.rms_norm(attended, f"{name}.post_attention_layernorm", config.post_norm_eps, offset=1))
        normed = norm(config, x, f"{name}.pre_feedforward_layernorm")
        fed = blocks.gated_mlp(config, normed, f"{name}.mlp", config.hidden_activation)
        x = ops.add(x, ops.rms_norm(fed, f"{name}.post_feedforward_layernorm", config.post_norm_eps, offset=1))
    normed = ops.rms_norm(x, "model.norm", config.rms_norm_eps, scale=config.output_multiplier)
    return ops.softcap(blocks.head(config, normed), config.final_logit_softcapping)
