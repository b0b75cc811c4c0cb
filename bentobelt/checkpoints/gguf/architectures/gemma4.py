"""Gemma 4. Its full layers have heads of their own size, and its last layers may read the KV cache of others."""

from bentobelt.checkpoints.gguf import rotary
from bentobelt.checkpoints.gguf.architectures import configs, gemma, parts
from bentobelt.checkpoints.gguf.architectures.configs import FULL, SLIDING
from bentobelt.checkpoints.gguf.layout import Config, Layout, Place, Places, passed_over
from bentobelt.checkpoints.gguf.source import Source

KEY_AND_VALUE_TENSORS = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
EXPERT_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def gemma4(source: Source) -> Layout:
    metadata = source.metadata
    kinds = configs.sliding_layers(source, period=6)
    if kinds[-1] != FULL or SLIDING not in kinds:  # transformers makes the last layer a full one
        raise metadata.refusal("attention.sliding_window_pattern")
    shared = metadata.whole("attention.shared_kv_layers", 0, least=0)
    if shared >= source.layers or set(kinds[: source.layers - shared]) != set(kinds):
        raise metadata.refusal("attention.shared_kv_layers")
    widths = source.by_layer("feed_forward_length")
    config = configs.outline(source) | _attention_config(source, kinds)
    config |= {
        "layer_types": kinds,
        "num_kv_shared_layers": shared,
        "sliding_window": metadata.whole("attention.sliding_window"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_activation": gemma.ACTIVATION,
        "rms_norm_eps": configs.epsilon(source),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": metadata.whole("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": source.vocabulary,
        "enable_moe_block": bool(metadata.whole("expert_count", 0, least=0)),
    }
    if widths != [_mlp_width(config, layer) for layer in range(source.layers)]:
        raise metadata.refusal("feed_forward_length")
    if config["enable_moe_block"]:
        config |= configs.routing(source, "num_experts", "top_k_experts")
        config["moe_intermediate_size"] = source.size("expert_feed_forward_length")
    layers = [_layer(config, layer) for layer in range(source.layers)]
    return Layout("gemma4_text", "Gemma4ForCausalLM", config, _outside_layers(config), layers)


def _attention_config(source: Source, kinds: list[str]) -> Config:
    metadata = source.metadata
    counts = source.by_layer("attention.head_count_kv")
    kv_heads = dict(zip(kinds, counts, strict=True))
    first_full = f"blk.{kinds.index(FULL)}"
    keys_are_values = source.has(f"{first_full}.attn_k.weight") and not source.has(f"{first_full}.attn_v.weight")
    # Only such layers have their own number of KV heads in transformers.
    if counts != [kv_heads[kind if keys_are_values else SLIDING] for kind in kinds]:
        raise metadata.refusal("attention.head_count_kv")
    full = configs.heads(source, kv_heads[FULL])
    sliding = configs.heads(source, kv_heads[SLIDING], suffix="_swa")
    for key, heads in (("rope.dimension_count", full), ("rope.dimension_count_swa", sliding)):
        if metadata.whole(key, heads["head_dim"]) != heads["head_dim"]:
            raise metadata.refusal(key)
    full_rope = rotary.proportional(metadata, source.numbers(rotary.FACTORS, full["head_dim"] // 2))
    return sliding | {
        "global_head_dim": full["head_dim"],
        "num_global_key_value_heads": full["num_key_value_heads"],
        "attention_k_eq_v": keys_are_values,
        "rope_parameters": {FULL: full_rope, SLIDING: gemma.sliding_rope(source)},
    }


def _shares(config: Config, layer: int) -> bool:
    return bool(layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"])


def _mlp_width(config: Config, layer: int) -> int:
    width: int = config["intermediate_size"]
    return 2 * width if config["use_double_wide_mlp"] and _shares(config, layer) else width


def _outside_layers(config: Config) -> Places:
    places = parts.outside_layers(config)
    if width := config["hidden_size_per_layer_input"]:
        total = config["num_hidden_layers"] * width
        places += [
            *parts.linear("per_layer_token_embd", "model.embed_tokens_per_layer", (config["vocab_size"], total)),
            *parts.linear("per_layer_model_proj", "model.per_layer_model_projection", (total, config["hidden_size"])),
            *parts.norms({"per_layer_proj_norm": "model.per_layer_projection_norm"}, width),
        ]
    return places


def _layer(config: Config, layer: int) -> Places:
    hidden = config["hidden_size"]
    places = [
        *parts.norms(parts.SANDWICH_NORMS, hidden),
        *_attention(config, layer),
        *parts.mlp(hidden, _mlp_width(config, layer)),
        Place("layer_output_scale.weight", "layer_scalar", (1,)),
    ]
    if config["enable_moe_block"]:
        count = config["num_experts"]
        places += [
            *parts.norms(EXPERT_NORMS, hidden),
            *parts.router(count, hidden, "router.proj"),
            Place("ffn_gate_inp.scale", "router.scale", (hidden,)),
            Place("ffn_down_exps.scale", "router.per_expert_scale", (count,)),
            *parts.experts(count, hidden, config["moe_intermediate_size"], "experts"),
        ]
    if width := config["hidden_size_per_layer_input"]:
        places += [
            *parts.linear("inp_gate", "per_layer_input_gate", (width, hidden)),
            *parts.linear("proj", "per_layer_projection", (hidden, width)),
            *parts.norms({"post_norm": "post_per_layer_input_norm"}, hidden),
        ]
    return places


def _attention(config: Config, layer: int) -> Places:
    is_full = config["layer_types"][layer] == FULL
    if is_full:
        config = config | {
            "head_dim": config["global_head_dim"],
            "num_key_value_heads": config["num_global_key_value_heads"],
        }
    places = parts.attention(config) + parts.norms(parts.HEAD_NORMS, config["head_dim"])
    if is_full and config["attention_k_eq_v"]:
        places = [place for place in places if place.tensor != "attn_v.weight"]
    unused = KEY_AND_VALUE_TENSORS if _shares(config, layer) else ()  # some checkpoints have them even so
    return [passed_over(place.tensor, place.shape) if place.tensor in unused else place for place in places]
