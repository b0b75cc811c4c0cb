"""The text model inside a multimodal checkpoint, as if it had been saved alone."""

import copy
from collections.abc import Collection
from typing import Any

from bentobelt.checkpoints.weights import Weights
from bentobelt.quantized import Weight

MODEL_TYPES = ("gemma3", "mistral3")  # given only text, these do just what their text models do
PREFIXES = {  # of a weight's name in such a checkpoint, and in the text model's own
    "language_model.": "",
    "model.language_model.": "model.",
}


def text_config(config: Any) -> Any:
    """With what the outer config says for both. Any other model's config is returned as it is."""
    if config.model_type not in MODEL_TYPES:
        return config
    text = copy.deepcopy(config.text_config)
    text.dtype = config.dtype or text.dtype
    text.tie_word_embeddings = bool(getattr(config, "tie_word_embeddings", False) or text.tie_word_embeddings)
    if getattr(config, "quantization_config", None):
        text.quantization_config = config.quantization_config
    return text


class TextWeights:
    """Weights under the text model's names. Those of a model that is not multimodal keep theirs."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        names = weights.keys()
        self._stored_names = {text_name(name): name for name in names}

    def keys(self) -> Collection[str]:
        return self._stored_names.keys()

    def get(self, name: str, /) -> Weight | None:
        if name not in self._stored_names:
            return None
        return self._weights.get(self._stored_names[name])


def text_name(name: str) -> str:
    for prefix, replacement in PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name
