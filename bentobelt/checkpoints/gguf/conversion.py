"""From the headers of a model's GGUF files, the small files that its folder would have, and an index of its weights."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from bentobelt.checkpoints.gguf import tensors
from bentobelt.checkpoints.gguf.header import Header, read_header
from bentobelt.checkpoints.gguf.index import INDEX_FILE, Entry, Index
from bentobelt.checkpoints.gguf.metadata import Metadata
from bentobelt.checkpoints.gguf.network import check_purpose, read_network
from bentobelt.checkpoints.gguf.tensors import Shard
from bentobelt.checkpoints.gguf.vocabulary import Vocabulary

DTYPES = {"F32": "float32", "F16": "float16"}  # any other file gets bfloat16, in which no model overflows
SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
TEMPLATES = {
    "chat_template": "chat_template.jinja",
    "chat_template.tool_use": "additional_chat_templates/tool_use.jinja",
}


def convert(shards: Sequence[Shard]) -> dict[str, str]:
    """Each file's text, by its name."""
    values, stored = _read_headers(shards)
    vocabulary = Vocabulary(values)
    network = read_network(values, stored, len(vocabulary.texts), functools.partial(tensors.read_numbers, shards))
    [(commonest_type, _)] = tensors.weights_by_type(stored).most_common(1)
    config = network.config | {
        "dtype": DTYPES.get(commonest_type, "bfloat16"),
        "bos_token_id": vocabulary.token("bos"),
        "eos_token_id": vocabulary.token("eos"),
        "pad_token_id": None,
        "_name_or_path": str(values.get("general.name", "")),
    }
    tokenizer_config = {
        "tokenizer_class": "TokenizersBackend",
        "clean_up_tokenization_spaces": False,
        **vocabulary.special_texts(),
    }
    quantization = tensors.quantization(Metadata(values, "general"), stored)
    architecture = values["general.architecture"]
    own = Metadata(values, architecture)
    sections = own.items("rope.dimension_sections", int) if own.has("rope.dimension_sections") else []
    return {
        "config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(_generation_config(values, vocabulary), indent=2),
        "tokenizer.json": vocabulary.tokenizer().to_str(),
        "tokenizer_config.json": json.dumps(tokenizer_config, indent=2),
        INDEX_FILE: Index(
            network.entries, [shard.size for shard in shards], quantization, architecture, sections
        ).to_json(),
        **_templates(values),
    }


def _read_headers(shards: Sequence[Shard]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata, which is in the first, and the tensors of all."""
    values: dict[str, Any] = {}
    stored: dict[str, Entry] = {}
    for number, shard in enumerate(shards):
        with _naming(shard, shards), shard.open() as stream:
            header = read_header(stream, shard.size)
            _check_place(header, number, len(shards))
            if number == 0:
                values = header.metadata
                check_purpose(values)
            own = tensors.locate(header, number, shard.size)
            if repeated := own.keys() & stored.keys():
                raise ValueError(f"it repeats the tensor {min(repeated)!r:.80}")
        stored |= own
    if not stored:
        raise ValueError("it has no tensors")
    return values, stored


@contextmanager
def _naming(shard: Shard, shards: Sequence[Shard]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if len(shards) == 1:
            raise
        raise ValueError(f"its part {shard.name!r}: {error}") from None


def _check_place(header: Header, number: int, count: int) -> None:
    split = Metadata(header.metadata, "split")
    stated_number = split.whole("no", 0, least=0)
    stated_count = split.whole("count", 1, least=0) or 1
    if stated_number != number or stated_count != count:
        raise ValueError(
            f"it is part {stated_number + 1} of {stated_count}, "
            f"so its name must end in -{stated_number + 1:05}-of-{stated_count:05}.gguf"
        )


def _generation_config(values: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    config: dict[str, Any] = {"eos_token_id": vocabulary.end_tokens()}
    if suppressed := vocabulary.suppressed_tokens():
        config["suppress_tokens"] = suppressed
    sampling = Metadata(values, "general.sampling")
    for key, name in SAMPLING.items():
        if sampling.has(key):
            config[name] = round(sampling.number(key, 0), 6)  # as it was before it became a float32
    if sampling.has("top_k"):
        config["top_k"] = sampling.whole("top_k", least=-1)
    return config


def _templates(values: Mapping[str, Any]) -> dict[str, str]:
    tokenizer = Metadata(values, "tokenizer")
    return {name: tokenizer.text(key) for key, name in TEMPLATES.items() if tokenizer.text(key, "")}
