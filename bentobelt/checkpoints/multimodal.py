"""The text model inside a multimodal checkpoint, as if it had been saved alone."""

import copy
from functools import partial
from typing import Any

from bentobelt.checkpoints.weights import LazyWeights, Weights

MODEL_TYPES = (  # given only text, these do just what their text models do
    *("gemma3", "gemma4", "gemma4_unified", "idefics3", "mistral3", "muse_glimmer", "smolvlm"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
)
PREFIXES = {  # of a weight's name in such a checkpoint, and in the text model's own
    "language_model.": "",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
}


def text_config(config: Any) -> Any:
    """With what the outer config says for both. Any other model's config is returned as it is."""
    if config.model_type not in MODEL_TYPES:
        return config
    text = copy.deepcopy(config.text_config)
    text.dtype = config.dtype or text.dtype
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    if getattr(config, "quantization_config", None):
        text.quantization_config = config.quantization_config
    return text


class TextWeights(LazyWeights):
    """Weights under the text model's names. Those of a model that is not multimodal keep theirs."""

    def __init__(self, weights: Weights) -> None:
        names = weights.keys()
        super().__init__({text_name(name): partial(weights.get, name) for name in names})


def text_name(name: str) -> str:
    for prefix, replacement in PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name
