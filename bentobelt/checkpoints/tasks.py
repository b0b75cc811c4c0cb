"""Telling from its config what a model is for."""

import re
from typing import Any

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError
from bentobelt.task import Task

GENERATING_HEADS = ("CausalLM", "ConditionalGeneration")
ENCODER_HEADS = ("MaskedLM", "PreTraining")
# Fields that only the config of such a model has.
OTHER_INPUTS = {
    "num_channels": "images",
    "pretrained_cfg": "images",
    "logit_scale_init_value": "images",
    "num_mel_bins": "audio",
    "conv_stride": "audio",
}


def recognize(checkpoint: Checkpoint, config: dict[str, Any]) -> Task:
    """Raises StartupError for a model that no runner is for."""
    architecture = next(iter(config.get("architectures") or []), "")
    head = match[1] if (match := re.search(r"For([A-Z]\w+)$", architecture)) else ""
    encoder = config.get("encoder") if isinstance(config.get("encoder"), dict) else {}
    inputs = next((kind for name, kind in OTHER_INPUTS.items() if name in config or name in (encoder or {})), None)
    generates_by_own_code = "AutoModelForCausalLM" in config.get("auto_map", {})

    def refusal(what: str) -> StartupError:
        described = architecture or config.get("model_type") or config.get("architecture")
        return StartupError(
            f"cannot serve {checkpoint.location!r}: it is a model for {what} ({described}), and no runner is for "
            "that. Write a Runnable for it, or set task if this is mistaken"
        )

    if inputs and not head.startswith("CausalLM"):
        is_plain = not head or head in GENERATING_HEADS or head == "SequenceClassification"
        raise refusal(inputs if is_plain else _in_words(head))
    if head == "SequenceClassification":
        return "reranking" if len(config.get("id2label") or [0, 1]) == 1 else "classification"
    if checkpoint.file("modules.json"):
        return "embedding"
    if head and not head.startswith(GENERATING_HEADS + ENCODER_HEADS) and not generates_by_own_code:
        raise refusal(_in_words(head))
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    is_bare = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    if (is_bare or head in ENCODER_HEADS) and not generates_by_own_code:
        return "embedding"
    return "generation"


def _in_words(head: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", head).lower()
