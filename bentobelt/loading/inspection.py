"""All that is known of a model from its config, its path included. It is found out once, and kept."""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch

from bentobelt import families
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import Unsupported
from bentobelt.graph.draft_head import HeadPrograms
from bentobelt.graph.program import Program, WeightCounts
from bentobelt.loading import backends, sizing
from bentobelt.loading.caching import cache_entry
from bentobelt.loading.encoder_decoder import EncoderFacts
from bentobelt.loading.options import LoadOptions
from bentobelt.loading.probe import ProbeResult
from bentobelt.loading.progress import Progress

STORED_DTYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
OVERFLOWING = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2", "t5", "mt5", "umt5")  # their values pass 65,504


@dataclass(frozen=True)
class ModelInfo:
    probed: ProbeResult
    program: Program | None  # on the tuned path
    tiny_program: Program | None  # with the same heads, to check a GPU's kernels on
    with_head: HeadPrograms | None  # if its config tells of a draft head
    weights: WeightCounts | None  # None if they cannot be counted before they are loaded
    stored_dtype: str
    overflows_float16: bool
    encoder: EncoderFacts | None
    context: int
    end_tokens: list[int]
    has_own_code: bool
    has_foreign_quantization: bool  # one that only transformers reads

    @property
    def all_weights(self) -> WeightCounts | None:
        """With those of any draft head."""
        if self.weights is None or self.with_head is None:
            return self.weights
        return self.weights._replace(layers=self.weights.layers + self.with_head.weight_count)


def inspect(checkpoint: Checkpoint, options: LoadOptions, progress: Progress) -> ModelInfo:
    """A result that may be down to chance is not kept, nor is what a model's own code had a part in."""
    stored_config = checkpoint.read_json("config.json") or {}
    may_run_own_code = options.trust_remote_code and "auto_map" in stored_config
    facts = [json.dumps(stored_config), repr(checkpoint.quantization()), backends.hardware(options.device)]
    entry = cache_entry("models", facts)
    found = None if may_run_own_code else entry.read()
    if not isinstance(found, ModelInfo):
        found = _inspect(checkpoint, options, progress)
        if not may_run_own_code and not found.probed.by_chance:
            entry.keep(found)
    return found if options.draft_head else replace(found, with_head=None)


def _inspect(checkpoint: Checkpoint, options: LoadOptions, progress: Progress) -> ModelInfo:
    from bentobelt.hf import pretrained, tiny_model  # which import transformers
    from bentobelt.loading import paths

    config = pretrained.read_config(checkpoint, options.trust_remote_code)
    has_own_code = options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    has_foreign_quantization = checkpoint.check_quantization() and checkpoint.quantization() is None
    if has_own_code:
        against_products = paths.FOREIGN if has_foreign_quantization else None
        probed = ProbeResult("plain", "it brings its own code", against_products=against_products)
    else:
        progress.begin("Trying a tiny copy of the model against transformers")
        probed = paths.choose(config, options.device, has_foreign_quantization, checkpoint.quantization())
    if probed.path != "tuned" and config.model_type in pretrained.ONLY_WITH_VISION:
        raise Unsupported(f"its text model can take only the tuned path, and it is {probed.reason}")
    if probed.path != "tuned" and families.is_encoder_decoder(config):
        raise Unsupported(f"an encoder-decoder can take only the tuned path, and it is {probed.reason}")
    program = families.record(config) if probed.path == "tuned" else None
    encoder = EncoderFacts.of(program) if program else None
    return ModelInfo(
        probed=probed,
        program=program,
        tiny_program=program and tiny_model.program(config),
        with_head=families.record_with_head(config) if program else None,
        weights=program.weight_counts if program else pretrained.count_weights(config, options.trust_remote_code),
        stored_dtype=STORED_DTYPES.get(config.dtype, "float32"),
        overflows_float16=config.model_type.startswith(OVERFLOWING),
        encoder=encoder,
        context=sizing.whole_context(encoder) if encoder else sizing.context(config.get_text_config()),
        end_tokens=_end_tokens(config.get_text_config()),
        has_own_code=has_own_code,
        has_foreign_quantization=has_foreign_quantization,
    )


def _end_tokens(config: Any) -> list[int]:
    named = getattr(config, "eos_token_id", None)
    if named is None:
        return []
    return [named] if isinstance(named, int) else list(named)
