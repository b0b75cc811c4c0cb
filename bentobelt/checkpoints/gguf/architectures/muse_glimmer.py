"""Muse Glimmer's language model. Its attention is gated, and rotates only in the layers with a window."""

import math

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.layout import Layout, passed_over
from bentobelt.checkpoints.gguf.source import Source


def muse_glimmer(source: Source) -> Layout:
    metadata = source.metadata
    config = configs.like_llama(source)
    configs.check_one_theta(source, config)
    kinds = configs.sliding_layers(source, period=4)
    theta = config["rope_parameters"]["rope_theta"]
    config |= {
        "layer_types": kinds,
        "layer_rope_theta": [theta if kind == configs.SLIDING else 0 for kind in kinds],
        "sliding_window": metadata.whole("attention.sliding_window"),
        "qk_scale_factor": _query_scale(source, config["head_dim"]),
        "output_multiplier": metadata.number("logit_scale"),
        "final_logit_softcapping": metadata.number("final_logit_softcapping"),
    }
    hidden, queries = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    layer = [
        *parts.norms(parts.SANDWICH_NORMS, hidden, parts.ONE_ADDED),
        *parts.attention(config, interleaved=True),
        *parts.linear("attn_gate", "self_attn.gate_proj", (queries, hidden)),
        passed_over("attn_q_norm.weight"),
        passed_over("attn_k_norm.weight"),
        *parts.dense_mlp(config),
    ]
    outside = parts.outside_layers(config)
    return Layout("muse_glimmer_text", "MuseGlimmerForConditionalGeneration", config, outside, [layer] * source.layers)


def _query_scale(source: Source, head_dim: int) -> float:
    """The norms of q and k have no weights. The converter makes some up, of this scale and of 1, for every layer.

    Only the first layer's are read, since on the hub each is a request.
    """
    queries = source.numbers("blk.0.attn_q_norm.weight", head_dim)
    keys = source.numbers("blk.0.attn_k_norm.weight", head_dim)
    if set(queries) != {queries[0]} or not 0 < queries[0] < math.inf or set(keys) != {1}:
        raise ValueError("its attn_q_norm or attn_k_norm has weights of its own, which is not supported")
    return queries[0]
