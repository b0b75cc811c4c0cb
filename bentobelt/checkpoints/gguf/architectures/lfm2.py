"""LFM2, in which most layers are a gated short convolution."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.index import Conversion
from bentobelt.checkpoints.gguf.layout import Config, Layout, Places
from bentobelt.checkpoints.gguf.source import Source

NORMS = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm"}
LAST_NORM = {"token_embd_norm": "model.embedding_norm"}  # whatever its name says


def lfm2(source: Source) -> Layout:
    config = _config(source)
    config["block_auto_adjust_ff_dim"] = False  # the file has the adjusted width
    layers = [_mixer(config, kind) + _mlp(config) for kind in config["layer_types"]]
    return Layout("lfm2", "Lfm2ForCausalLM", config, parts.outside_layers(config, last_norm=LAST_NORM), layers)


def lfm2moe(source: Source) -> Layout:
    configs.check_sigmoid_router(source)
    dense_layers = source.metadata.whole("leading_dense_block_count", 0, least=0)
    config = _config(source) | configs.routing(source, "num_experts")
    config |= {
        "num_dense_layers": dense_layers,
        "moe_intermediate_size": source.size("expert_feed_forward_length"),
        "use_expert_bias": source.any_layer_has("exp_probs_b.bias"),
        "routed_scaling_factor": source.metadata.number("expert_weights_scale", 1.0),
        "norm_topk_prob": True,
    }
    layers = [
        _mixer(config, kind) + (_mlp(config) if layer < dense_layers else _experts(config))
        for layer, kind in enumerate(config["layer_types"])
    ]
    return Layout("lfm2_moe", "Lfm2MoeForCausalLM", config, parts.outside_layers(config, last_norm=LAST_NORM), layers)


def _config(source: Source) -> Config:
    config = configs.like_llama(source)
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": configs.hybrid_layers(source, "conv"),
        "conv_L_cache": source.metadata.whole("shortconv.l_cache"),
    }


def _mixer(config: Config, kind: str) -> Places:
    hidden, taps = config["hidden_size"], config["conv_L_cache"]
    norms = parts.norms(NORMS, hidden)
    if kind == configs.FULL:
        return norms + parts.attention(config, output="out_proj") + parts.norms(HEAD_NORMS, config["head_dim"])
    return [
        *norms,
        *parts.linear("shortconv.in_proj", "conv.in_proj", (3 * hidden, hidden)),
        *parts.linear("shortconv.conv", "conv.conv", (hidden, taps), Conversion(original_shape=(hidden, 1, taps))),
        *parts.linear("shortconv.out_proj", "conv.out_proj", (hidden, hidden)),
    ]


def _mlp(config: Config) -> Places:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    return parts.mlp(hidden, width, "feed_forward", names=parts.NUMBERED_PROJECTIONS)


def _experts(config: Config) -> Places:
    count, hidden = config["num_experts"], config["hidden_size"]
    places = parts.router(count, hidden, "feed_forward.gate")
    places += parts.experts(count, hidden, config["moe_intermediate_size"], "feed_forward.experts")
    if config["use_expert_bias"]:
        places.append(parts.choice_bias(count, "feed_forward.expert_bias"))
    return places
