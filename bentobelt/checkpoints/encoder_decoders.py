"""Which encoder-decoders the engine runs. It is told from a config alone, before torch is imported."""

from collections.abc import Mapping
from typing import Any

FAMILIES = {"bart": "bart", "marian": "marian", "mt5": "t5", "t5": "t5", "whisper": "whisper"}  # by `model_type`


def has_family(config: Mapping[str, Any]) -> bool:
    """A family has one embedding for its encoder and its decoder."""
    if config.get("model_type") not in FAMILIES or not config.get("is_encoder_decoder", True):
        return False
    may_tie = config.get("tie_word_embeddings", True) or config["model_type"] not in ("bart", "marian")
    return bool(may_tie and config.get("share_encoder_decoder_embeddings", True))
