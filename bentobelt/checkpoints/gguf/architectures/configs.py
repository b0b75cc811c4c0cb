"""The parts of a config that several architectures have."""

from bentobelt.checkpoints.gguf import rotary
from bentobelt.checkpoints.gguf.layout import Config
from bentobelt.checkpoints.gguf.source import Source

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
SIGMOID_ROUTER = 2  # a value of `expert_gating_func`


def outline(source: Source) -> Config:
    """What every architecture has."""
    return {
        "vocab_size": source.vocabulary,
        "hidden_size": source.metadata.whole("embedding_length"),
        "num_hidden_layers": source.layers,
        "num_attention_heads": source.size("attention.head_count"),
        "max_position_embeddings": source.metadata.whole("context_length"),
        "tie_word_embeddings": not source.has("output.weight"),
    }


def epsilon(source: Source) -> float:
    return source.metadata.number("attention.layer_norm_rms_epsilon")


def heads(source: Source, kv_heads: int | None = None, suffix: str = "") -> Config:
    """`suffix` ends the keys of a kind of layer that has its own."""
    metadata = source.metadata
    query_heads = source.size("attention.head_count")
    if kv_heads is None:
        kv_heads = source.size("attention.head_count_kv", query_heads)
    head_dim = metadata.whole(f"attention.key_length{suffix}", metadata.whole("embedding_length") // query_heads)
    if not kv_heads or query_heads % kv_heads or head_dim % 2 or not head_dim:
        raise ValueError(f"it has {query_heads} heads of {head_dim} and {kv_heads} for keys, which cannot be")
    if metadata.whole(f"attention.value_length{suffix}", head_dim) != head_dim:
        raise metadata.refusal(f"attention.value_length{suffix}")
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim}


def sizes(source: Source) -> Config:
    """Llama's config, but for its RoPE."""
    mlp = source.size("feed_forward_length")
    return outline(source) | heads(source) | {"intermediate_size": mlp, "rms_norm_eps": epsilon(source)}


def like_llama(source: Source) -> Config:
    config = sizes(source)
    return config | {"rope_parameters": rope(source, config["head_dim"])}


def rope(source: Source, head_dim: int, may_rotate_part: bool = False) -> Config:
    metadata = source.metadata
    rotated = metadata.whole("rope.dimension_count", head_dim)
    share = rotated / head_dim
    is_usable_part = may_rotate_part and share < 1 and int(head_dim * share) == rotated and not rotated % 2
    if share != 1 and not is_usable_part:
        raise metadata.refusal("rope.dimension_count")
    factors = {name: source.numbers(name, rotated // 2) for name in rotary.FACTOR_TENSORS if source.has(name)}
    parameters = rotary.rope_parameters(metadata, metadata.whole("context_length"), factors)
    if may_rotate_part:
        parameters["partial_rotary_factor"] = share
    return parameters


def check_one_theta(source: Source, config: Config) -> None:
    """For a config that cannot give the layers with a window their own."""
    theta = config["rope_parameters"]["rope_theta"]
    if source.metadata.number("rope.freq_base_swa", theta) != theta:
        raise source.metadata.refusal("rope.freq_base_swa")


def sliding_layers(source: Source, period: int) -> list[str]:
    """As `layer_types`. Unless the file says otherwise, the last of each `period` layers sees everything."""
    key = "attention.sliding_window_pattern"
    if source.metadata.has_list(key):
        slides = source.by_layer(key)
    else:
        period = source.metadata.whole(key, period)
        slides = [(layer + 1) % period for layer in range(source.layers)]
    return [SLIDING if each else FULL for each in slides]


def hybrid_layers(source: Source, other_kind: str) -> list[str]:
    """As `layer_types`. A layer with no KV heads is of the other kind."""
    kv_heads = source.by_layer("attention.head_count_kv", source.size("attention.head_count"))
    return [FULL if each else other_kind for each in kv_heads]


def routing(source: Source, count_field: str, used_field: str = "num_experts_per_tok") -> Config:
    experts = source.metadata.whole("expert_count")
    used = source.size("expert_used_count")
    if used > experts:
        raise source.metadata.refusal("expert_used_count")
    return {count_field: experts, used_field: used}


def grouped_routing(source: Source, groups: int = 1, used_groups: int = 1) -> Config:
    """DeepSeek V3's router. The arguments hold unless the file says."""
    metadata = source.metadata
    check_sigmoid_router(source)
    config = routing(source, "n_routed_experts")
    groups = metadata.whole("expert_group_count", groups)
    used_groups = metadata.whole("expert_group_used_count", used_groups)
    group_size, left_over = divmod(config["n_routed_experts"], groups)
    if left_over or group_size < 2:  # a group is scored by its two best experts
        raise metadata.refusal("expert_group_count")
    if used_groups > groups or used_groups * group_size < config["num_experts_per_tok"]:
        raise metadata.refusal("expert_group_used_count")
    return config | {
        "n_group": groups,
        "topk_group": used_groups,
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
        "moe_intermediate_size": source.size("expert_feed_forward_length"),
    }


def check_sigmoid_router(source: Source) -> None:
    if source.metadata.whole("expert_gating_func", SIGMOID_ROUTER) != SIGMOID_ROUTER:
        raise source.metadata.refusal("expert_gating_func")
