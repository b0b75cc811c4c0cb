"""LFM2: gated short convolutions, with some layers of attention between them."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, head_dim, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value

MLP_PARTS = ("w1", "w3", "w2")


def short_convolution(config: Config, x: Value, name: str) -> Value:
    b, c, inputs = ops.split(ops.linear(x, f"{name}.in_proj", 3 * x.width), [x.width] * 3)
    convolved = ops.causal_conv(ops.mul(b, inputs), f"{name}.conv", config.conv_L_cache, config.conv_bias)
    return ops.linear(ops.mul(convolved, c), f"{name}.out_proj", x.width)


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    queries = ops.rms_norm(queries, f"{name}.q_layernorm", config.norm_eps, head_dim(config))
    keys = ops.rms_norm(keys, f"{name}.k_layernorm", config.norm_eps, head_dim(config))
    return blocks.attention(config, queries, keys, values, name, rotary_of(config, index), out="out_proj")


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    return blocks.gated_mlp(config, x, name, "silu", width, MLP_PARTS)


def model(config: Config, mlp: llama.Block = mlp) -> Value:
    x = blocks.embed(config)
    for index, layer_type in enumerate(config.layer_types):
        name = f"model.layers.{index}"
        normed = ops.rms_norm(x, f"{name}.operator_norm", config.norm_eps)
        if layer_type == "conv":
            x = ops.add(x, short_convolution(config, normed, f"{name}.conv"))
        else:
            x = ops.add(x, attention(config, normed, f"{name}.self_attn", index))
        x = ops.add(x, mlp(config, ops.rms_norm(x, f"{name}.ffn_norm", config.norm_eps), f"{name}.feed_forward", index))
    return blocks.head(config, ops.rms_norm(x, "model.embedding_norm", config.norm_eps))
