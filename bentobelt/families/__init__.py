"""The model families of the tuned path. Each is a file whose `model(config)` writes its forward pass in `graph.ops`."""

from functools import partial
from importlib import import_module
from typing import Any

from bentobelt.checkpoints import encoder_decoders
from bentobelt.errors import Unsupported
from bentobelt.graph.draft_head import HeadPrograms
from bentobelt.graph.nodes import Value
from bentobelt.graph.program import Program

FAMILIES = {  # from a config's `model_type` to its file
    "deepseek_v3": "deepseek_v3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "glm4_moe_lite": "deepseek_v3",
    "gpt_oss": "gpt_oss",
    "granite": "granite",
    "granitemoe": "granite_moe",
    "granitemoehybrid": "granite_hybrid",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2_moe",
    "llama": "llama",
    "ministral3": "ministral3",
    "mistral": "mistral",
    "mixtral": "mixtral",
    "muse_glimmer_text": "muse_glimmer",
    "nemotron_h": "nemotron_h",
    "olmo3": "olmo3",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
    "qwen3_next": "qwen3_next",
    "qwen3_vl_moe_text": "qwen3_moe",
    "qwen3_vl_text": "qwen3",
    "smollm3": "smollm3",
}
HEAD_COUNTS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # a config has one of these, or Qwen3-Next's none


def record(config: Any) -> Program:
    """From the config of a text model, as transformers has read it. Raises Unsupported if no family can run it."""
    if is_encoder_decoder(config):
        return Program.of_decoder(logits_of(encoder_decoders.FAMILIES[config.model_type], config))
    if config.model_type not in FAMILIES:
        raise Unsupported("it is of no family that the tuned path knows")
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        raise Unsupported("its attention is not causal")
    return Program.of_decoder(logits_of(FAMILIES[config.model_type], config))


def record_with_head(config: Any) -> HeadPrograms | None:
    """If its file has a `draft_head`, and the config says that the model has one. Of several, the first is used."""
    file = FAMILIES.get(config.model_type)
    draft_head = getattr(import_module(f"{__name__}.{file}"), "draft_head", None) if file else None
    has_head = config.model_type == "qwen3_next" or any(getattr(config, name, 0) for name in HEAD_COUNTS)
    if not (file and draft_head and has_head):
        return None
    try:
        return HeadPrograms.of(logits_of(file, config), partial(draft_head, config))
    except Unsupported:
        return None


def is_encoder_decoder(config: Any) -> bool:
    """And has a family."""
    return config.model_type in encoder_decoders.FAMILIES and encoder_decoders.has_family(config.to_dict())


def logits_of(file: str, config: Any) -> Value:
    result: Value = import_module(f"{__name__}.{file}").model(config)
    return result
