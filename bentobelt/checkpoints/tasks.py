"""Telling from its config what a model is for."""

import re
from pathlib import Path
from typing import Any

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError
from bentobelt.task import Task

GENERATING_HEADS = ("CausalLM", "ConditionalGeneration")
ENCODER_HEADS = ("MaskedLM", "PreTraining")
TASKS_OF_HEADS: dict[str, Task] = {
    "ImageClassification": "image-classification",
    "ImageClassificationWithTeacher": "image-classification",
    "ObjectDetection": "object-detection",
    "CTC": "transcription",
}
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
    head = _head(architecture)
    generates_by_own_code = "AutoModelForCausalLM" in config.get("auto_map", {})

    def refusal(purpose: str) -> StartupError:
        described = architecture or config.get("model_type") or config.get("architecture")
        return StartupError(
            f"cannot serve {checkpoint.location!r}: it is a model for {purpose} ({described}), and no runner is for "
            "that. Write a Runnable for it, or set task if this is mistaken"
        )

    if head in TASKS_OF_HEADS:
        return TASKS_OF_HEADS[head]
    if architecture == "WhisperForConditionalGeneration":
        return "transcription"
    other_input = _other_input(config)
    if other_input and not head.startswith("CausalLM"):
        head_tells_nothing = head in ("", "SequenceClassification", *GENERATING_HEADS)
        raise refusal(other_input if head_tells_nothing else _in_words(head))
    if head == "SequenceClassification":
        has_one_label = len(config.get("id2label") or ()) == 1
        return "reranking" if has_one_label else "classification"
    if modules := checkpoint.file("modules.json"):
        return "reranking" if b"LogitScore" in modules.read_bytes() else "embedding"
    if architecture == "Qwen3ForCausalLM" and "reranker" in Path(checkpoint.location).name.lower():
        return "reranking"  # only its name tells it from a chat model
    if head == "TokenClassification":
        return "token-classification"
    if head and not head.startswith(GENERATING_HEADS + ENCODER_HEADS) and not generates_by_own_code:
        raise refusal(_in_words(head))
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    is_bare = architecture.endswith("Model") and not architecture.endswith("LMHeadModel")
    if (is_bare or head in ENCODER_HEADS) and not generates_by_own_code:
        return "embedding"
    return "generation"


def _head(architecture: str) -> str:
    """As "MaskedLM" is of "BertForMaskedLM". A bare model has none."""
    found = re.search(r"For([A-Z]\w+)$", architecture)
    return found[1] if found else ""


def _other_input(config: dict[str, Any]) -> str | None:
    """What it takes, if that is not text."""
    fields = set(config)
    if isinstance(config.get("encoder"), dict):
        fields.update(config["encoder"])
    return next((kind for name, kind in OTHER_INPUTS.items() if name in fields), None)


def _in_words(head: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", head).lower()
