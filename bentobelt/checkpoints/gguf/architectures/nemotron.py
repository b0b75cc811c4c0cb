"""Nemotron-H. A layer is one norm, and then Mamba-2, attention, an MLP or experts."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.architectures.mamba import Mamba
from bentobelt.checkpoints.gguf.layout import Config, Layout, Places, within
from bentobelt.checkpoints.gguf.source import Source


def nemotron_h(source: Source) -> Layout:
    metadata = source.metadata
    metadata.ignore_under("rope")  # nothing rotates, though the converter writes it as if it were Llama
    mamba = Mamba.read(source)
    config = configs.outline(source) | configs.heads(source)
    config |= {
        "intermediate_size": source.size("feed_forward_length"),
        "layer_norm_epsilon": _epsilon(source),
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.head_dim,
        "n_groups": mamba.groups,
        "ssm_state_size": mamba.state,
        "conv_kernel": mamba.taps,
        "use_conv_bias": mamba.has_conv_bias,
    }
    mixers = {configs.LINEAR: mamba.places("mixer"), configs.FULL: parts.attention(config, "mixer", interleaved=True)}
    if source.any_layer_has("ffn_gate_inp.weight"):
        feed_forward = "moe"
        config |= _experts_config(source)
        mixers[feed_forward] = _experts(config)
    else:
        feed_forward = "mlp"
        mixers[feed_forward] = parts.mlp(mamba.hidden, config["intermediate_size"], "mixer", gated=False)

    kinds = configs.hybrid_layers(source, configs.LINEAR)
    widths = source.by_layer("feed_forward_length")
    config["layers_block_type"] = [feed_forward if width else kind for kind, width in zip(kinds, widths, strict=True)]
    layers = [parts.norms({"attn_norm": "norm"}, mamba.hidden) + mixers[kind] for kind in config["layers_block_type"]]
    outside = parts.outside_layers(config, last_norm={"output_norm": "model.norm_f"}, embedding="model.embeddings")
    draft_head = _draft_head(mamba.hidden, mixers[configs.FULL], mixers["moe"]) if "moe" in mixers else []
    return Layout("nemotron_h", "NemotronHForCausalLM", config, outside, layers, draft_head)


def _draft_head(hidden: int, attention: Places, experts: Places) -> Places:
    """Its two layers are one in the file."""
    ends = parts.draft_ends(hidden, ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"))
    norms = parts.norms({"attn_norm": "0.norm", "post_attention_norm": "1.norm"}, hidden)
    return within("mtp.layers", ends + norms + within("0", attention) + within("1", experts))


def _epsilon(source: Source) -> float:
    """A file has either key or both. The first is from the field that transformers reads."""
    if not source.metadata.has("attention.layer_norm_epsilon"):
        return configs.epsilon(source)
    source.metadata.ignore("attention.layer_norm_rms_epsilon")
    return source.metadata.number("attention.layer_norm_epsilon")


def _experts_config(source: Source) -> Config:
    metadata = source.metadata
    metadata.ignore("expert_shared_count")  # the width below is that of them all
    return configs.grouped_routing(source) | {
        "moe_shared_expert_intermediate_size": metadata.whole("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.whole("moe_latent_size", 0, least=0) or None,
    }


def _experts(config: Config) -> Places:
    count, hidden, latent = config["n_routed_experts"], config["hidden_size"], config["moe_latent_size"]
    shared = config["moe_shared_expert_intermediate_size"]
    places = [
        *parts.router(count, hidden, "mixer.gate"),
        parts.choice_bias(count, "mixer.gate.e_score_correction_bias"),
        *parts.experts(count, latent or hidden, config["moe_intermediate_size"], "mixer.experts", gated=False),
        *parts.mlp(hidden, shared, "mixer.shared_experts", suffix="_shexp", gated=False),
    ]
    if latent:
        places += parts.linear("ffn_latent_down", "mixer.fc1_latent_proj", (latent, hidden))
        places += parts.linear("ffn_latent_up", "mixer.fc2_latent_proj", (hidden, latent))
    return places
