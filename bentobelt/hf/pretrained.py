"""What transformers reads of a checkpoint. A second start on the tuned path never imports this."""

import copy
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)

from bentobelt import families
from bentobelt.checkpoints import encoder_decoders, multimodal
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import Unsupported
from bentobelt.graph.program import WeightCounts

OWN_CODE = "it brings its own code, which runs only for a model in the settings, with BENTOBELT_TRUST_REMOTE_CODE=true"
SMALL_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_attention_heads": 1}
QWEN_VISION = {"vision_config": SMALL_VISION | {"depth": 0, "out_hidden_size": 8, "deepstack_visual_indexes": []}}
# Text models that transformers has no class for but one with a vision tower, and the least tower that each takes.
ONLY_WITH_VISION: dict[str, dict[str, Any]] = {
    "muse_glimmer_text": {
        "vision_config": SMALL_VISION | {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    },
    "qwen3_vl_text": QWEN_VISION,
    "qwen3_vl_moe_text": QWEN_VISION,
}


def read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Of a multimodal model, that of its text model. Raises Unsupported if it shows that the model cannot be served."""
    own_code = (checkpoint.read_json("config.json") or {}).get("auto_map", {})
    try:
        config = AutoConfig.from_pretrained(**checkpoint.pretrained(), trust_remote_code=trust_remote_code)
    except ValueError:
        if own_code and not trust_remote_code:
            raise Unsupported(OWN_CODE) from None
        raise
    if families.is_encoder_decoder(config):
        return config
    config = multimodal.text_config(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in ONLY_WITH_VISION:
        if "AutoModelForCausalLM" not in own_code:
            raise Unsupported(f"transformers has no causal language model of the type {config.model_type}")
        if not trust_remote_code:
            raise Unsupported(OWN_CODE)
    return config


def empty_model(config: Any, **arguments: Any) -> Any:
    """With the weights that transformers starts from. It takes tokens, and gives logits."""
    if config.model_type not in ONLY_WITH_VISION:
        return _auto_class(config.to_dict()).from_config(config, **arguments)
    whole = AutoConfig.for_model(
        config.model_type.removesuffix("_text"),
        text_config=config,
        tie_word_embeddings=getattr(config, "tie_word_embeddings", False),
        **copy.deepcopy(ONLY_WITH_VISION[config.model_type]),
    )
    return AutoModelForImageTextToText.from_config(whole, **arguments)


def model_arguments(config: Any) -> dict[str, Any]:
    """For `from_config` and `from_pretrained`."""
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return {"attn_implementation": "eager"}  # transformers' default attention leaves out the cap on scores
    return {}


def count_weights(config: Any, trust_remote_code: bool) -> WeightCounts | None:
    """None if the model cannot be built without its weights."""
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        tables = {id(module.weight) for module in ends if module is not None}
    except Exception:
        return None
    in_tables = sum(weight.numel() for weight in model.parameters() if id(weight) in tables)
    return WeightCounts(layers=model.num_parameters() - in_tables, tables=in_tables)


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str, trust_remote_code: bool, **arguments: Any) -> Any:
    """All at once, on the CPU."""
    auto_class = _auto_class(checkpoint.read_json("config.json"))
    model, report = checkpoint.load(
        auto_class, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True, **arguments
    )
    missing = sorted(report["missing_keys"])
    if missing:  # transformers would fill them with noise
        raise Unsupported(f"its files lack {len(missing)} of a causal language model's weights, such as {missing[0]}")
    return model.eval()


def _auto_class(config: dict[str, Any]) -> Any:
    if not encoder_decoders.has_family(config):
        return AutoModelForCausalLM
    return AutoModelForSpeechSeq2Seq if "num_mel_bins" in config else AutoModelForSeq2SeqLM
