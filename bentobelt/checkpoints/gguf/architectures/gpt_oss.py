"""gpt-oss. The gate and up projections, which its checkpoints interleave, stay apart as the file has them."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.layout import Layout, Place
from bentobelt.checkpoints.gguf.source import Source


def gpt_oss(source: Source) -> Layout:
    metadata = source.metadata
    config = configs.like_llama(source) | configs.routing(source, "num_local_experts")
    configs.check_one_theta(source, config)
    if config["rope_parameters"]["rope_type"] == "yarn":  # early files do not say, and gpt-oss does not truncate
        config["rope_parameters"]["truncate"] = metadata.flag("rope.scaling.yarn_truncate", False)
    config |= {
        "intermediate_size": source.size("expert_feed_forward_length"),
        "sliding_window": metadata.whole("attention.sliding_window"),
        "layer_types": configs.sliding_layers(source, period=2),
        "attention_bias": True,
    }
    count, hidden = config["num_local_experts"], config["hidden_size"]
    layer = [
        *parts.norms(parts.POST_ATTENTION_NORMS, hidden),
        *parts.attention(config),
        Place("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],)),
        *parts.router(count, hidden, "mlp.router", bias=True),
        *parts.experts(count, hidden, config["intermediate_size"], bias=True),
    ]
    return Layout("gpt_oss", "GptOssForCausalLM", config, parts.outside_layers(config), [layer] * source.layers)
