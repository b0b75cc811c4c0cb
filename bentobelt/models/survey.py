"""All that is known of a model from its config, its path included. It is found out once, and kept."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.models import devices, families, sizing
from bentobelt.models.description import Description
from bentobelt.models.options import LoadOptions
from bentobelt.models.progress import Progress
from bentobelt.models.records import record_of
from bentobelt.models.sizing import WeightCounts
from bentobelt.models.verdict import Verdict

STORED_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


@dataclass(frozen=True)
class Survey:
    verdict: Verdict
    description: Description | None  # on the tuned path
    weights: WeightCounts | None  # None if they cannot be counted before they are loaded
    stored_dtype: str
    context: int
    end_tokens: list[int]
    has_own_code: bool
    has_foreign_quantization: bool  # one that only transformers reads


def survey(checkpoint: Checkpoint, options: LoadOptions, progress: Progress) -> Survey:
    """A verdict that may be down to chance is not kept, nor is what a model's own code had a part in."""
    stored_config = checkpoint.read_json("config.json") or {}
    may_run_own_code = options.trust_remote_code and "auto_map" in stored_config
    facts = [json.dumps(stored_config), repr(checkpoint.quantization()), devices.hardware(options.device)]
    record = record_of("surveys", facts)
    if not may_run_own_code and (kept := record.read()):
        return _from_json(kept)
    found = _survey(checkpoint, options, progress)
    if not may_run_own_code and not found.verdict.by_chance:
        record.write(_to_json(found))
    return found


def _survey(checkpoint: Checkpoint, options: LoadOptions, progress: Progress) -> Survey:
    from bentobelt.models import paths, pretrained  # which import transformers

    config = pretrained.read_config(checkpoint, options.trust_remote_code)
    has_own_code = options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    has_foreign_quantization = checkpoint.check_quantization() and checkpoint.quantization() is None
    if has_own_code:
        against_products = paths.FOREIGN if has_foreign_quantization else None
        verdict = Verdict("plain", "it brings its own code", against_products=against_products)
    else:
        progress.begin("Trying a miniature of the model against transformers")
        verdict = paths.choose(config, options.device, has_foreign_quantization)
    if verdict.path == "tuned":
        description = families.describe(config)
        sizes = description.sizes
        weights: WeightCounts | None = WeightCounts(sizes.layer_weights, tables=sizes.weights - sizes.layer_weights)
    else:
        description = None
        weights = pretrained.count_weights(config, options.trust_remote_code)
    return Survey(
        verdict=verdict,
        description=description,
        weights=weights,
        stored_dtype=STORED_DTYPES.get(config.dtype, "float32"),
        context=sizing.context(config.get_text_config()),
        end_tokens=_end_tokens(config.get_text_config()),
        has_own_code=has_own_code,
        has_foreign_quantization=has_foreign_quantization,
    )


def _end_tokens(config: Any) -> list[int]:
    named = getattr(config, "eos_token_id", None)
    if named is None:
        return []
    return [named] if isinstance(named, int) else list(named)


def _to_json(found: Survey) -> dict[str, Any]:
    return asdict(found) | {"description": found.description and found.description.to_json()}


def _from_json(fields: dict[str, Any]) -> Survey:
    fields["verdict"] = Verdict(**fields["verdict"])
    if fields["description"]:
        fields["description"] = Description.from_json(fields["description"])
    if fields["weights"]:
        fields["weights"] = WeightCounts(**fields["weights"])
    return Survey(**fields)
