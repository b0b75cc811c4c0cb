"""Llama, and the architectures that differ little from it."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.layout import Config, Layout
from bentobelt.checkpoints.gguf.source import Source

SMOLLM3_PERIOD = 4  # the last of each so many layers does not rotate


def llama(source: Source) -> Layout:
    if source.metadata.whole("expert_count", 0, least=0):
        return _mixtral(source)
    return llama_layout(source, "llama", "LlamaForCausalLM", configs.like_llama(source))


def llama_layout(source: Source, model_type: str, class_name: str, config: Config) -> Layout:
    """With the biases that the file has."""
    biases = {"attention_bias": source.has("blk.0.attn_output.bias"), "mlp_bias": source.has("blk.0.ffn_down.bias")}
    return _dense_layout(model_type, class_name, config | biases)


def _dense_layout(model_type: str, class_name: str, config: Config) -> Layout:
    layer = parts.norms(parts.NORMS, config["hidden_size"])
    layer += parts.attention(config, interleaved=True) + parts.dense_mlp(config)
    return Layout(model_type, class_name, config, parts.outside_layers(config), [layer] * config["num_hidden_layers"])


def _mixtral(source: Source) -> Layout:
    config = configs.like_llama(source) | configs.routing(source, "num_local_experts")
    config["sliding_window"] = None
    count, hidden, width = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    layer = [
        *parts.norms(parts.NORMS, hidden),
        *parts.attention(config, interleaved=True),
        *parts.router(count, hidden, "block_sparse_moe.gate"),
        *parts.experts(count, hidden, width, "block_sparse_moe.experts", names=parts.NUMBERED_PROJECTIONS),
    ]
    return Layout("mixtral", "MixtralForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)


def mistral3(source: Source) -> Layout:
    config = configs.like_llama(source)
    temperature = source.metadata.number("attention.temperature_scale", 0)
    if not temperature:
        return llama_layout(source, "llama", "LlamaForCausalLM", config)
    if config["rope_parameters"]["rope_type"] != "yarn":
        raise source.metadata.refusal("attention.temperature_scale")
    config["rope_parameters"]["llama_4_scaling_beta"] = temperature
    config["sliding_window"] = None
    return _dense_layout("ministral3", "Ministral3ForCausalLM", config)


def smollm3(source: Source) -> Layout:
    rotates = [int((layer + 1) % SMOLLM3_PERIOD != 0) for layer in range(source.layers)]
    if source.metadata.has("attention.rope_pattern"):
        rotates = source.by_layer("attention.rope_pattern")
    config = configs.like_llama(source) | {"no_rope_layers": rotates}
    return llama_layout(source, "smollm3", "SmolLM3ForCausalLM", config)


def phi3(source: Source) -> Layout:
    config = configs.sizes(source)
    rope = configs.rope(source, config["head_dim"], may_rotate_part=True)
    context = config["max_position_embeddings"]
    config |= {
        "rope_parameters": rope,
        "sliding_window": source.metadata.whole("attention.sliding_window", 0, least=0) or None,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", context),
    }
    hidden, width = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = [
        *parts.norms(parts.NORMS, hidden),
        *parts.linear("attn_qkv", "self_attn.qkv_proj", (queries + 2 * keys, hidden)),
        *parts.linear("attn_output", "self_attn.o_proj", (hidden, queries)),
        *parts.linear("ffn_up", "mlp.gate_up_proj", (2 * width, hidden)),
        *parts.linear("ffn_down", "mlp.down_proj", (hidden, width)),
    ]
    return Layout("phi3", "Phi3ForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)


def olmo2(source: Source) -> Layout:
    config = configs.like_llama(source)
    after_blocks = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
    layer = [
        *parts.norms(after_blocks, config["hidden_size"]),
        *parts.norms({"attn_q_norm": "self_attn.q_norm"}, config["num_attention_heads"] * config["head_dim"]),
        *parts.norms({"attn_k_norm": "self_attn.k_norm"}, config["num_key_value_heads"] * config["head_dim"]),
        *parts.attention(config),
        *parts.dense_mlp(config),
    ]
    return Layout("olmo2", "Olmo2ForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)
