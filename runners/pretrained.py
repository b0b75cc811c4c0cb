"""Loading a transformers model for a Runnable."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

import bentobelt

Text = Annotated[str, Field(max_length=2**17)]
FEW = Field(max_length=2048, fail_fast=True)


def by_length(characters: Callable[[Any], int] = len) -> bentobelt.Batching:
    """Batches of rows that are about as long. Characters stand in for tokens: they cost nothing to count."""

    def length(row: Any) -> int:
        count = characters(row)
        return min(count, 2048) + count // 64 + 8  # the model reads only the start, but the tokenizer reads it all

    return bentobelt.Batching(max_size=64, length=length, max_padded=32768)


def load(runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str) -> tuple[Any, Any, int]:
    """The tokenizer, the model as this `Auto` class in float32 on the runnable's device, and its longest input."""
    import torch
    import transformers

    auto_class = getattr(transformers, kind)
    trust: dict[str, Any] = {"trust_remote_code": runnable.settings.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(**model.pretrained(), **trust)
        with torch.device("meta"):  # what cannot be built is refused before its weights are fetched
            auto_class.from_config(config, **trust)
        tokenizer = transformers.AutoTokenizer.from_pretrained(**model.pretrained(), **trust)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer")
        network, report = auto_class.from_pretrained(
            **model.pretrained(weights=True), dtype=torch.float32, output_loading_info=True, **trust
        )
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise bentobelt.StartupError(f"cannot load {model.name!r} for {model.task}: {reason}") from error
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        raise bentobelt.StartupError(f"{model.name!r} is not a model for {model.task}: it has no {missing[0]}")
    longest = min(tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 512))
    return tokenizer, network.to(runnable.device).eval(), longest


def padded(encoded: Any, pad_token: int | None, device: Any) -> dict[str, Any]:
    """Tokenized rows as tensors, padded on the right so that no position moves. Under the mask, any token will do."""
    import torch

    width = max(1, *map(len, encoded["input_ids"]))
    tensors = {}
    for name, rows in encoded.items():
        filling = (pad_token or 0) if name == "input_ids" else 0
        tensors[name] = torch.tensor([row + [filling] * (width - len(row)) for row in rows], device=device)
    return tensors
