"""Latent attention with DeepSeek V3's router, which GLM-4.7-Flash has too."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.layout import Config, Layout, Places, passed_over, within
from bentobelt.checkpoints.gguf.source import Source

# Early files of DeepSeek V3 and R1 do not give their groups of experts. They are known by these sizes.
V3_LAYERS_AND_EXPERTS = (61, 256)
V3_GROUPS_AND_USED = (8, 4)


def deepseek2(source: Source) -> Layout:
    metadata = source.metadata
    # Not every file names its router, but only one with a sigmoid has this bias.
    if not source.any_layer_has("exp_probs_b.bias"):
        raise ValueError("its router is not DeepSeek V3's, and no other is supported for deepseek2")
    is_v3 = (source.layers, metadata.whole("expert_count")) == V3_LAYERS_AND_EXPERTS
    is_split = metadata.has("attention.key_length_mla")
    dense_layers = metadata.whole("leading_dense_block_count", 0, least=0)
    config = configs.outline(source) | _attention_config(source, is_split)
    config |= configs.grouped_routing(source, *V3_GROUPS_AND_USED) if is_v3 else configs.grouped_routing(source)
    config |= {
        "intermediate_size": source.size("feed_forward_length"),
        "rms_norm_eps": configs.epsilon(source),
        "first_k_dense_replace": dense_layers,
        "n_shared_experts": metadata.whole("expert_shared_count"),
    }
    attention = parts.norms(parts.NORMS, config["hidden_size"]) + _attention(config, is_split)
    layers = [
        attention + (parts.dense_mlp(config) if layer < dense_layers else _experts(config))
        for layer in range(source.layers)
    ]
    ends = parts.draft_ends(config["hidden_size"], ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    draft_head = within(f"model.layers.{source.layers}", ends + attention + _experts(config))
    return Layout("deepseek_v3", "DeepseekV3ForCausalLM", config, parts.outside_layers(config), layers, draft_head)


def _attention_config(source: Source, is_split: bool) -> Config:
    """Where `kv_b_proj` is split, the usual keys describe the latent, and a head's sizes are under others."""
    metadata = source.metadata
    metadata.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    suffix = "_mla" if is_split else ""
    rotated = metadata.whole("rope.dimension_count")
    if rotated % 2:
        raise metadata.refusal("rope.dimension_count")
    return {
        "num_key_value_heads": source.size("attention.head_count"),
        "q_lora_rank": metadata.whole("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": metadata.whole("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": metadata.whole(f"attention.key_length{suffix}", least=rotated + 1) - rotated,
        "v_head_dim": metadata.whole(f"attention.value_length{suffix}"),
        "rope_interleave": True,
        "rope_parameters": _rope(source, rotated),
    }


def _rope(source: Source, rotated: int) -> Config:
    """Here YaRN's multiplier is a tenth of `mscale_all_dim`, which scales whole scores. `mscale` is the same."""
    rope = configs.rope(source, rotated)
    mscale = round(10 * source.metadata.number("rope.scaling.yarn_log_multiplier", 0), 6)
    if rope["rope_type"] == "yarn" and mscale:
        attention_factor = source.metadata.number("rope.scaling.attn_factor", 1.0)
        rope |= {"mscale": mscale, "mscale_all_dim": mscale, "attention_factor": attention_factor}
    return rope


def _attention(config: Config, is_split: bool) -> Places:
    hidden, heads, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotated, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    queries = heads * (plain + rotated)
    places = [
        *parts.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (latent + rotated, hidden)),
        *parts.norms({"attn_kv_a_norm": "self_attn.kv_a_layernorm"}, latent),
        *parts.linear("attn_output", "self_attn.o_proj", (hidden, heads * value)),
    ]
    if rank := config["q_lora_rank"]:
        places += parts.linear("attn_q_a", "self_attn.q_a_proj", (rank, hidden))
        places += parts.norms({"attn_q_a_norm": "self_attn.q_a_layernorm"}, rank)
        places += parts.linear("attn_q_b", "self_attn.q_b_proj", (queries, rank))
    else:
        places += parts.linear("attn_q", "self_attn.q_proj", (queries, hidden))
    # Some files have both forms.
    if is_split:
        places += parts.linear("attn_k_b", "self_attn.k_b_proj.{}", (heads, latent, plain))
        places += parts.linear("attn_v_b", "self_attn.v_b_proj.{}", (heads, value, latent))
        return [*places, passed_over("attn_kv_b.weight")]
    places += parts.linear("attn_kv_b", "self_attn.kv_b_proj", (heads * (plain + value), latent))
    return [*places, passed_over("attn_k_b.weight"), passed_over("attn_v_b.weight")]


def _experts(config: Config) -> Places:
    count, hidden, width = config["n_routed_experts"], config["hidden_size"], config["moe_intermediate_size"]
    return [
        *parts.router(count, hidden),
        parts.choice_bias(count, "mlp.gate.e_score_correction_bias"),
        *parts.experts(count, hidden, width),
        *parts.mlp(hidden, config["n_shared_experts"] * width, "mlp.shared_experts", suffix="_shexp"),
    ]
