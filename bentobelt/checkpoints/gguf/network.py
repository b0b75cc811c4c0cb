"""From a file's metadata and tensors, a transformers config and the weights that go with it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from bentobelt.checkpoints.gguf.architectures import ARCHITECTURES
from bentobelt.checkpoints.gguf.index import Entry
from bentobelt.checkpoints.gguf.layout import Config, Place, Places
from bentobelt.checkpoints.gguf.metadata import Metadata
from bentobelt.checkpoints.gguf.source import Source

# These change no answer.
HINTS = ("vocab_size", "rope.scaling.finetuned", "tensor_data_layout", "use_parallel_residual")
CACHE_SCALES = (".k_scale", ".v_scale")  # tensors for a KV cache in FP8
# In any architecture, a file may have one tensor with the rows of several, in this order.
FUSED = {
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "attn_qkv.bias": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
}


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
    if "prism.hadamard.version" in values:
        raise ValueError("its weights are rotated, as its prism.hadamard keys say, which is not supported")


def read_network(
    values: Mapping[str, Any], stored: Mapping[str, Entry], vocabulary: int, read: Callable[[Entry], list[float]]
) -> Network:
    """`stored` is by names in GGUF. Every tensor must be used, and have the shape that the metadata implies."""
    name = values["general.architecture"]
    metadata = Metadata(values, name)
    metadata.ignore("attention.causal", *HINTS)
    source = Source(metadata, stored, vocabulary, read)
    layout = ARCHITECTURES[name](source)
    metadata.check_all_read()
    entries = dict(_weights(source, "", layout.outside_layers))
    for number, places in enumerate(layout.layers):
        for name, entry in _weights(source, f"blk.{number}.", places):
            entries[f"model.layers.{number}.{name}"] = entry
    if unused := [tensor for tensor in source.unused if not tensor.endswith(CACHE_SCALES)]:
        raise ValueError(f"it has the tensor {min(unused)!r:.80}, for which {layout.model_type} has no use")
    config = layout.config | {"model_type": layout.model_type, "architectures": [layout.class_name]}
    if layout.draft_head:
        config["num_nextn_predict_layers"] = 0
        with suppress(ValueError):  # the model runs without it
            entries |= dict(_weights(source, f"blk.{source.layers}.", layout.draft_head))
            config["num_nextn_predict_layers"] = 1
    return Network(config, entries)


def _weights(source: Source, prefix: str, places: Sequence[Place]) -> Iterator[tuple[str, Entry]]:
    by_tensor = {place.tensor: place for place in places}
    fused_in: dict[str, tuple[str, Places]] = {}
    for fused, parts in FUSED.items():
        if source.has(prefix + fused) and by_tensor.keys() >= set(parts):
            fused_in |= dict.fromkeys(parts, (fused, [by_tensor[part] for part in parts]))
    for place in places:
        if place.name is None:
            source.unused.discard(prefix + place.tensor)
            continue
        tensor, together = fused_in.get(place.tensor, (place.tensor, [place]))
        for number, entry in enumerate(_cut_out(source, prefix + tensor, together, place)):
            yield place.name.format(number), replace(entry, conversion=place.conversion)


def _cut_out(source: Source, tensor: str, parts: Places, place: Place) -> list[Entry]:
    """The weights of `place`, from a tensor that has the rows of all the `parts`."""
    axis = int("{}" in str(place.name))
    heights = [part.shape[axis] for part in parts]
    whole = source.take(tensor, (*place.shape[:axis], sum(heights), *place.shape[axis + 1 :]))
    stacked = place.shape[0] if axis else 1
    each_bytes = whole.length // stacked
    row_bytes, left_over = divmod(each_bytes, sum(heights))
    if left_over and len(parts) > 1:
        raise ValueError(f"its tensor {tensor} is of the type {whole.type}, which cannot be split")
    start = whole.start + row_bytes * sum(heights[: parts.index(place)])
    length = each_bytes * place.shape[axis] // sum(heights)
    return [
        Entry(whole.shard, start + number * each_bytes, length, whole.type, place.shape[axis:])
        for number in range(stacked)
    ]
