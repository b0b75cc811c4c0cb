"""A model's generation_config.json: what we follow, and a warning for what we do not."""

import logging
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError

logger = logging.getLogger(__name__)

FILE = "generation_config.json"
# These would not change an answer. `max_length` counts the prompt, and is mostly a leftover from training.
HINTS = {
    "_from_model_config",
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "disable_compile",
    "low_memory",
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "trust_remote_code",
    "use_cache",
}
# Keys that do nothing at 1. All others do nothing at 0, or when empty.
NEUTRAL_AT_ONE = {
    "encoder_repetition_penalty",
    "guidance_scale",
    "length_penalty",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "typical_p",
}


class Defaults(BaseModel):
    do_sample: bool = True
    temperature: float = Field(1, ge=0)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = 0
    min_p: float = Field(0, ge=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    max_new_tokens: int = Field(0, ge=0)
    eos_token_id: int | list[int] = []
    suppress_tokens: list[int] = []


class EncoderDecoderDefaults(Defaults):
    do_sample: bool = False
    decoder_start_token_id: int = Field(ge=0)
    max_length: int = Field(0, ge=0)


class TextToTextDefaults(EncoderDecoderDefaults):
    num_beams: int = Field(1, ge=1)
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    min_length: int = Field(0, ge=0)
    min_new_tokens: int = Field(0, ge=0)
    no_repeat_ngram_size: int = Field(0, ge=0)
    bad_words_ids: list[list[int]] = []
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] = []


Kind = TypeVar("Kind", bound=Defaults)


def read_defaults(checkpoint: Checkpoint, kind: type[Kind]) -> Kind:
    stored = checkpoint.read_json(FILE)
    if issubclass(kind, EncoderDecoderDefaults) and (stored is None or isinstance(stored, dict)):
        config = checkpoint.read_json("config.json")  # where older checkpoints have them all
        names = kind.model_fields if stored is None else ["decoder_start_token_id"]
        stored = {name: config.get(name) for name in names} | (stored or {})
    stored = stored or {}
    if not isinstance(stored, dict):
        raise StartupError(f"{FILE} of {checkpoint.location!r} is not a JSON object")
    stored = {key: value for key, value in stored.items() if value is not None}
    try:
        defaults = kind.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(f"{FILE} of {checkpoint.location!r}: {problem['loc'][0]}: {problem['msg']}") from None
    ignored = sorted(key for key, value in stored.items() if key not in kind.model_fields and _is_ignored(key, value))
    if ignored:
        logger.warning(
            "%s of %s has keys that are not applied, so answers may differ from transformers': %a",
            FILE,
            checkpoint.location,
            ", ".join(ignored),
        )
    if not defaults.do_sample:
        return defaults.model_copy(update={"temperature": 0})
    return defaults


def _is_ignored(key: str, value: Any) -> bool:
    """Whether transformers would act on this key, where we do not."""
    if key in HINTS:
        return False
    if key in NEUTRAL_AT_ONE:
        return bool(value != 1)
    return bool(value) or key.endswith("_token_id")  # 0 is a token too
