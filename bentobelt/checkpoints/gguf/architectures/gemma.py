"""Gemma 1, 2 and 3."""

from bentobelt.checkpoints.gguf.architectures import configs, parts
from bentobelt.checkpoints.gguf.layout import Config, Layout, Places
from bentobelt.checkpoints.gguf.rotary import DEFAULT_THETA
from bentobelt.checkpoints.gguf.source import Source

ACTIVATION = "gelu_pytorch_tanh"
# The files do not say how Gemma scales its queries. Only the models of 27B, with this many layers, do it unusually.
GEMMA2_27B_LAYERS = 46
GEMMA3_27B_LAYERS = 62


def gemma(source: Source) -> Layout:
    config = configs.like_llama(source)
    config["hidden_act"] = ACTIVATION
    norms = parts.norms(parts.NORMS, config["hidden_size"], parts.ONE_ADDED)
    return _layout("gemma", "GemmaForCausalLM", config, norms)


def gemma2(source: Source) -> Layout:
    metadata = source.metadata
    config = configs.like_llama(source)
    configs.check_one_theta(source, config)
    config |= {
        "hidden_activation": ACTIVATION,
        "sliding_window": metadata.whole("attention.sliding_window", 4096),
        "layer_types": configs.sliding_layers(source, period=2),
        "query_pre_attn_scalar": _query_scalar(config, GEMMA2_27B_LAYERS),
        "attn_logit_softcapping": metadata.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30.0),
    }
    norms = parts.norms(parts.SANDWICH_NORMS, config["hidden_size"], parts.ONE_ADDED)
    return _layout("gemma2", "Gemma2ForCausalLM", config, norms)


def gemma3(source: Source) -> Layout:
    metadata = source.metadata
    config = configs.like_llama(source)
    window = metadata.whole("attention.sliding_window", 0, least=0)
    config |= {
        "hidden_activation": ACTIVATION,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": configs.sliding_layers(source, period=6 if window else 1),
        "query_pre_attn_scalar": _query_scalar(config, GEMMA3_27B_LAYERS),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {configs.FULL: config["rope_parameters"], configs.SLIDING: sliding_rope(source)},
    }
    norms = parts.norms(parts.SANDWICH_NORMS, config["hidden_size"], parts.ONE_ADDED)
    norms += parts.norms(parts.HEAD_NORMS, config["head_dim"], parts.ONE_ADDED)
    return _layout("gemma3_text", "Gemma3ForCausalLM", config, norms)


def sliding_rope(source: Source) -> Config:
    return {"rope_type": "default", "rope_theta": source.metadata.number("rope.freq_base_swa", DEFAULT_THETA)}


def _layout(model_type: str, class_name: str, config: Config, norms: Places) -> Layout:
    layers = [norms + parts.attention(config) + parts.dense_mlp(config)] * config["num_hidden_layers"]
    return Layout(model_type, class_name, config, parts.outside_layers(config, parts.ONE_ADDED), layers)


def _query_scalar(config: Config, layers_of_27b: int) -> int:
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])
