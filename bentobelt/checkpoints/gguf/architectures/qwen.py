"""Qwen2 and Qwen3. Given only text, Qwen3-VL is Qwen3."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.layout import Config, Layout, Places
from bentobelt.checkpoints.gguf.source import Source

FOR_IMAGES = ("rope.dimension_sections", "n_deepstack_layers")  # text has the same position in each section


def qwen2(source: Source) -> Layout:
    config = configs.like_llama(source)
    layer = parts.norms(parts.NORMS, config["hidden_size"])
    layer += parts.attention(config, qkv_bias=True) + parts.dense_mlp(config)
    return Layout("qwen2", "Qwen2ForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)


def qwen3(source: Source) -> Layout:
    source.metadata.ignore(*FOR_IMAGES)
    config = configs.like_llama(source)
    layer = _before_mlp(config) + parts.dense_mlp(config)
    return Layout("qwen3", "Qwen3ForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)


def qwen3moe(source: Source) -> Layout:
    source.metadata.ignore(*FOR_IMAGES)
    config = configs.like_llama(source) | experts_config(source) | {"norm_topk_prob": True}
    layer = _before_mlp(config) + routed_experts(config)
    return Layout("qwen3_moe", "Qwen3MoeForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)


def experts_config(source: Source) -> Config:
    return configs.routing(source, "num_experts") | {"moe_intermediate_size": source.size("expert_feed_forward_length")}


def routed_experts(config: Config) -> Places:
    count, hidden = config["num_experts"], config["hidden_size"]
    return parts.router(count, hidden) + parts.experts(count, hidden, config["moe_intermediate_size"])


def _before_mlp(config: Config) -> Places:
    norms = parts.norms(parts.NORMS, config["hidden_size"]) + parts.norms(parts.HEAD_NORMS, config["head_dim"])
    return norms + parts.attention(config)
