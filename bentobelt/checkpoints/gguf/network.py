"""From a file's metadata and tensors, a transformers config and the weights that go with it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from bentobelt.checkpoints.gguf import rotary
from bentobelt.checkpoints.gguf.architectures import (
    ARCHITECTURES,
    HEAD,
    INTERLEAVED_HEADS,
    OUTSIDE_LAYERS,
    UNTIED_HEAD,
    Architecture,
    Config,
    Place,
)
from bentobelt.checkpoints.gguf.index import Entry
from bentobelt.checkpoints.gguf.metadata import Metadata

# These change no answer.
HINTS = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "use_parallel_residual")


@dataclass(frozen=True)
class Network:
    config: Config
    entries: dict[str, Entry]  # by their names in safetensors


def check_purpose(values: Mapping[str, Any]) -> None:
    """It must be a language model that we know."""
    general = Metadata(values, "general")
    name = general.text("architecture", "")
    kind = general.text("type", "model")
    if kind == "adapter":
        raise ValueError("it is an adapter, not a whole model")
    if kind in ("mmproj", "projector") or name == "clip":
        raise ValueError("it is a projector for images or audio: give the language model's own file")
    if kind == "imatrix":
        raise ValueError("it is an importance matrix, not a model")
    own = Metadata(values, general.text("architecture"))
    if own.whole("pooling_type", 0, least=0) or not own.flag("attention.causal", True):
        raise ValueError("it is a model for embedding or reranking, and only language models are read from GGUF")
    if name not in ARCHITECTURES:
        raise ValueError(f"its architecture is {name!r:.60}, and those read from GGUF are {', '.join(ARCHITECTURES)}")


def read_network(
    values: Mapping[str, Any], stored: Mapping[str, Entry], vocabulary: int, read: Callable[[Entry], list[float]]
) -> Network:
    """`stored` is by names in GGUF. Every tensor must be used, and have the shape that the metadata implies."""
    name = values["general.architecture"]
    metadata = Metadata(values, name)
    metadata.ignore("attention.causal", *HINTS)
    architecture = _variant(ARCHITECTURES[name], metadata)
    config = _sizes(metadata, vocabulary)
    if config["num_hidden_layers"] > len(stored):
        raise ValueError(f"it has {len(stored)} tensors, too few for its {config['num_hidden_layers']} layers")
    config |= {
        "model_type": architecture.model_type,
        "architectures": [architecture.class_name],
        "tie_word_embeddings": HEAD not in stored,
        "rope_parameters": _rope(metadata, architecture, config, stored, read),
    }
    for flag, places in architecture.optional.items():
        config[flag] = any(f"blk.0.{each}" in stored for each in places)
    config |= architecture.configure(metadata, config)
    entries = _rename(architecture, config, stored)
    metadata.check_all_read()
    return Network(config, entries)


def _variant(architecture: Architecture, metadata: Metadata) -> Architecture:
    for key, variant in architecture.variants.items():
        if metadata.number(key, 0):
            return variant
    return architecture


def _sizes(metadata: Metadata, vocabulary: int) -> Config:
    hidden = metadata.whole("embedding_length")
    heads = metadata.whole("attention.head_count")
    kv_heads = metadata.whole("attention.head_count_kv", heads)
    head_dim = metadata.whole("attention.key_length", hidden // heads)
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise ValueError(f"it has {heads} heads of {head_dim} and {kv_heads} for keys, which cannot be")
    if metadata.whole("attention.value_length", head_dim) != head_dim:
        raise metadata.refusal("attention.value_length")
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": metadata.whole("feed_forward_length"),
        "num_hidden_layers": metadata.whole("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.whole("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
    }


def _rope(
    metadata: Metadata,
    architecture: Architecture,
    config: Config,
    stored: Mapping[str, Entry],
    read: Callable[[Entry], list[float]],
) -> Config:
    head_dim = config["head_dim"]
    rotated = metadata.whole("rope.dimension_count", head_dim)
    share = rotated / head_dim
    is_usable_part = architecture.may_rotate_part and share < 1 and int(head_dim * share) == rotated and not rotated % 2
    if share != 1 and not is_usable_part:
        raise metadata.refusal("rope.dimension_count")
    factors = {}
    for name in rotary.FACTOR_TENSORS:
        if name in stored:
            _check_shape(name, stored[name], (rotated // 2,))
            factors[name] = read(stored[name])
    parameters = rotary.rope_parameters(metadata, config["max_position_embeddings"], factors)
    if share != 1:
        parameters["partial_rotary_factor"] = share
    return parameters


def _places(architecture: Architecture, config: Config) -> dict[str, Place]:
    places = dict(OUTSIDE_LAYERS)
    if not config["tie_word_embeddings"]:
        places |= UNTIED_HEAD
    layer = dict(architecture.layer)
    for flag, optional in architecture.optional.items():
        if config[flag]:
            layer |= optional
    for number in range(config["num_hidden_layers"]):
        for name, place in layer.items():
            places[f"blk.{number}.{name}"] = place._replace(name=f"model.layers.{number}.{place.name}")
    return places


def _dimensions(config: Config) -> dict[str, int]:
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return {
        "vocabulary": config["vocab_size"],
        "hidden": config["hidden_size"],
        "head": config["head_dim"],
        "queries": queries,
        "keys": keys,
        "qkv": queries + 2 * keys,
        "mlp": config["intermediate_size"],
        "gate_up": 2 * config["intermediate_size"],
        "experts": config.get("num_local_experts") or config.get("num_experts", 0),
        "expert_mlp": config.get("moe_intermediate_size", 0),
    }


def _rename(architecture: Architecture, config: Config, stored: Mapping[str, Entry]) -> dict[str, Entry]:
    places = _places(architecture, config)
    dimensions = _dimensions(config)
    entries: dict[str, Entry] = {}
    for name, place in places.items():
        if name not in stored:
            raise ValueError(f"it lacks the tensor {name}")
        entry = stored[name]
        _check_shape(name, entry, tuple(dimensions[each] for each in place.shape.split()))
        role = name.split(".")[-2]
        if architecture.interleaves and role in INTERLEAVED_HEADS:
            entry = replace(entry, interleaved_heads=config[INTERLEAVED_HEADS[role]])
        if role.endswith("norm"):
            entry = replace(entry, added=architecture.added_to_norms)
        entries |= _by_expert(place.name, entry) if "{expert}" in place.name else {place.name: entry}
    unused = stored.keys() - places.keys() - set(rotary.FACTOR_TENSORS)
    if unused:
        raise ValueError(f"it has the tensor {min(unused)!r:.80}, for which {architecture.model_type} has no use")
    return entries


def _by_expert(name: str, entry: Entry) -> dict[str, Entry]:
    experts = entry.shape[0]
    each = replace(entry, shape=entry.shape[1:], length=entry.length // experts)
    return {
        name.format(expert=expert): replace(each, start=entry.start + expert * each.length) for expert in range(experts)
    }


def _check_shape(name: str, entry: Entry, shape: tuple[int, ...]) -> None:
    if entry.shape != shape:
        raise ValueError(f"its tensor {name} is {list(entry.shape)}, and its metadata makes it {list(shape)}")
