"""Loading a transformers model for a Runnable."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

import bentobelt

Text = Annotated[str, Field(max_length=2**17)]
FEW = Field(max_length=2048, fail_fast=True)


def by_length(characters: Callable[[Any], int] = len) -> bentobelt.Batching:
    """Batches of rows that are about as long. Characters stand in for tokens: they cost nothing to count."""
    return bentobelt.Batching(max_size=64, length=lambda row: min(characters(row), 2048) + 8, max_padded=32768)


def load(runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str) -> tuple[Any, Any, int]:
    """The tokenizer, the model as this `Auto` class in float32 on the runnable's device, and its longest input."""
    import torch
    import transformers

    trust = {"trust_remote_code": runnable.settings.trust_remote_code}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.location, **trust)
        network, report = getattr(transformers, kind).from_pretrained(
            model.location, dtype=torch.float32, output_loading_info=True, **trust
        )
    except (OSError, ValueError) as error:
        raise bentobelt.StartupError(
            f"cannot load {model.name!r} for {model.task}: {str(error).splitlines()[0]}"
        ) from error
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise bentobelt.StartupError(f"{model.name!r} is not a model for {model.task}: it has no {missing[0]}")
    longest = min(tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 512))
    return tokenizer, network.to(runnable.device).eval(), longest
