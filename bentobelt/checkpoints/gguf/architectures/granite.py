"""Granite: dense, with experts, or with Mamba-2 in most layers.

A Granite 4 that has only attention is written as `granite` or `granitemoe`, but with the hybrid's metadata.
"""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.architectures.llama import llama_layout
from bentobelt.checkpoints.gguf.architectures.mamba import Mamba
from bentobelt.checkpoints.gguf.layout import Config, Layout, Places
from bentobelt.checkpoints.gguf.source import Source

SHARED_WIDTH = "expert_shared_feed_forward_length"
ROTATES = "rope.scaling.finetuned"  # Granite's own use of this key


def granite(source: Source) -> Layout:
    source.metadata.ignore_under("ssm")
    config = _rotating_config(source)
    config["intermediate_size"] = source.metadata.whole(SHARED_WIDTH, config["intermediate_size"])
    return llama_layout(source, "granite", "GraniteForCausalLM", config)


def granitemoe(source: Source) -> Layout:
    if source.metadata.whole(SHARED_WIDTH, 0, least=0):
        return granitehybrid(source)
    config = _rotating_config(source) | configs.routing(source, "num_local_experts")
    config["attention_bias"] = source.has("blk.0.attn_output.bias")
    layer = parts.norms(parts.NORMS, config["hidden_size"])
    layer += parts.attention(config, interleaved=True) + _experts(config)
    return Layout("granitemoe", "GraniteMoeForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)


def granitehybrid(source: Source) -> Layout:
    metadata = source.metadata
    rotates = metadata.flag(ROTATES, True)
    config = _rotating_config(source) if rotates else _config(source)
    if not rotates:
        metadata.ignore_under("rope")
    hidden = config["hidden_size"]
    shared = metadata.whole(SHARED_WIDTH, config["intermediate_size"])
    config |= {
        "layer_types": configs.hybrid_layers(source, configs.LINEAR),
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": shared,
        "attention_bias": source.any_layer_has("attn_output.bias"),
    }

    mixers = {configs.FULL: parts.attention(config, interleaved=True)}
    if configs.LINEAR in config["layer_types"]:
        mamba = Mamba.read(source)
        config |= _mamba_config(source, mamba)
        mixers[configs.LINEAR] = mamba.places("mamba")
    else:
        metadata.ignore_under("ssm")
        config["mamba_n_heads"] = 1  # transformers checks it against the width, even so

    names = ("gate_proj", "up_proj", "output_linear")  # the halves of `input_linear` may be of different types
    if metadata.whole("expert_count", 0, least=0):
        config |= configs.routing(source, "num_local_experts")
        mlp = _experts(config) + parts.mlp(hidden, shared, "shared_mlp", suffix="_shexp", names=names)
    else:
        metadata.ignore("expert_used_count")
        config |= {"num_local_experts": 0, "num_experts_per_tok": 0}
        mlp = parts.mlp(hidden, shared, "shared_mlp", names=names)
    layers = [parts.norms(parts.NORMS, hidden) + mixers[kind] + mlp for kind in config["layer_types"]]
    return Layout("granitemoehybrid", "GraniteMoeHybridForCausalLM", config, parts.outside_layers(config), layers)


def _config(source: Source) -> Config:
    metadata = source.metadata
    config = configs.sizes(source)
    return config | {
        "attention_multiplier": metadata.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": metadata.number("embedding_scale", 1.0),
        "residual_multiplier": metadata.number("residual_scale", 1.0),
        "logits_scaling": metadata.number("logit_scale", 1.0),
    }


def _rotating_config(source: Source) -> Config:
    if not source.metadata.flag(ROTATES, True):
        raise source.metadata.refusal(ROTATES)
    config = _config(source)
    return config | {"rope_parameters": configs.rope(source, config["head_dim"])}


def _mamba_config(source: Source, mamba: Mamba) -> Config:
    expand, left_over = divmod(mamba.heads * mamba.head_dim, mamba.hidden)
    if left_over:
        raise source.metadata.refusal("ssm.inner_size")
    return {
        "mamba_expand": expand,
        "mamba_n_heads": mamba.heads,
        "mamba_d_head": mamba.head_dim,
        "mamba_n_groups": mamba.groups,
        "mamba_d_state": mamba.state,
        "mamba_d_conv": mamba.taps,
        "mamba_conv_bias": mamba.has_conv_bias,
    }


def _experts(config: Config) -> Places:
    count, hidden = config["num_local_experts"], config["hidden_size"]
    experts = parts.experts(count, hidden, config["intermediate_size"], "block_sparse_moe.experts")
    return parts.router(count, hidden, "block_sparse_moe.router") + experts
