"""From the header of an `mmproj` file, the config, the image processor and the weights of a vision tower."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from bentobelt.checkpoints.gguf.index import Conversion, Entry, Index, Strided
from bentobelt.checkpoints.gguf.layout import Config
from bentobelt.checkpoints.gguf.metadata import Metadata
from bentobelt.checkpoints.weights import LazyWeights, Weights
from bentobelt.quantized import as_floats

BICUBIC, BILINEAR, LANCZOS = 3, 2, 1  # as Pillow numbers them
QWEN_TYPES = {"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl_moe", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
QWEN_PATCHES = "vision.patch_embed.proj.weight"  # of which a file has a tensor for each frame
GEMMA4_PATCHES = "vision.patch_embedder.input_proj.weight"  # which a file has as a convolution
UNUSED = r"a\.|mm\.a\.|v\.token_embd\.img_break"  # for sound, or in the text model too


class ProjectorFile(NamedTuple):
    config: Config
    preprocessing: Config
    entries: dict[str, Entry]  # by the names that the towers know


class _Source(NamedTuple):
    metadata: Metadata  # under `clip`
    stored: Mapping[str, Entry]
    text_config: Config
    text: Index
    vision: Config  # what every tower's config has


class _Layout(NamedTuple):
    config: Config
    preprocessing: Config
    modules: Mapping[str, str]  # from those in the file, with N for a layer's number
    conversions: Mapping[str, Conversion] = {}  # by a pattern for the names in the file


def read_tower(values: Mapping[str, Any], stored: Mapping[str, Entry], config: Config, text: Index) -> ProjectorFile:
    """Raises ValueError if it is not for this text model. The towers check the weights' shapes as they load them."""
    metadata = Metadata(values, "clip")
    kind = metadata.text("vision.projector_type", "") or metadata.text("projector_type")
    read, architectures = PROJECTORS.get(kind, (None, ()))
    if read is None or text.architecture not in architectures:
        raise ValueError(f"it is of the type {kind!r:.40}")
    if metadata.whole("vision.projection_dim") != config["hidden_size"]:
        raise ValueError("it is for a model of another width")
    vision = {
        "hidden_size": metadata.whole("vision.embedding_length"),
        "intermediate_size": metadata.whole("vision.feed_forward_length"),
        "num_hidden_layers": metadata.whole("vision.block_count"),
        "num_attention_heads": metadata.whole("vision.attention.head_count"),
        "image_size": metadata.whole("vision.image_size"),
        "patch_size": metadata.whole("vision.patch_size"),
    }
    stored = _with_mlps_in_order(stored, vision["hidden_size"])
    layout = read(_Source(metadata, stored, config, text, vision))
    shared = ("hidden_size", "vocab_size", "rms_norm_eps", "num_attention_heads", "num_key_value_heads")
    text_config = {name: config[name] for name in shared}
    whole = layout.config | {"text_config": text_config | layout.config.get("text_config", {}), "image_token_id": 0}
    normalization = {name: metadata.items(f"vision.{name}", float, 3) for name in ("image_mean", "image_std")}
    entries = {}
    for tensor, entry in stored.items():
        if not re.match(UNUSED, tensor):
            conversion = next((each for key, each in layout.conversions.items() if re.search(key, tensor)), None)
            entries[_name(tensor, layout.modules)] = replace(entry, conversion=conversion)
    return ProjectorFile(whole, normalization | layout.preprocessing, entries)


def with_derived(weights: Weights) -> Weights:
    """In the shapes that they had before the converter."""
    readers: dict[str, Callable[[], Any]] = {name: partial(weights.get, name) for name in weights.keys()}  # noqa: SIM118
    if second := readers.get(f"{QWEN_PATCHES}.1"):
        first = readers[QWEN_PATCHES]
        readers[QWEN_PATCHES] = lambda: torch.stack([as_floats(first()), as_floats(second())], 2)
    if GEMMA4_PATCHES in readers:
        stored = readers[GEMMA4_PATCHES]
        readers[GEMMA4_PATCHES] = lambda: as_floats(stored()).permute(0, 2, 3, 1).flatten(1)
    for name in filter(re.compile(r"put_m(in|ax)$").search, list(readers)):
        readers[name] = partial(lambda read: as_floats(read()).reshape(()), readers[name])
    return LazyWeights(readers)


def _name(tensor: str, modules: Mapping[str, str]) -> str:
    for stored, module in modules.items():
        if found := re.fullmatch(re.escape(stored).replace("N", r"(\d+)") + r"(\..+)?", tensor):
            *numbers, ending = found.groups("")
            name = module.replace("N", "".join(numbers)) + ending
            return re.sub(r"\.linear(?=\.(in|out)put_)|(?<=_table)\.weight", "", name)
    raise ValueError(f"it has the tensor {tensor!r:.80}, for which its tower has no use")


def _with_mlps_in_order(stored: Mapping[str, Entry], width: int) -> Mapping[str, Entry]:
    """Early files of Gemma 3 and SmolVLM have the names of an MLP's two matrices the wrong way round."""
    down = stored.get("v.blk.0.ffn_down.weight")
    if down is None or down.shape[0] == width:
        return stored
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {re.sub("ffn_up|ffn_down", lambda found: other[found[0]], name): entry for name, entry in stored.items()}


def _layers(prefix: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"v.blk.N.{stored}": f"{prefix}.N.{module}" for stored, module in modules.items()}


def _siglip(source: _Source) -> tuple[Config, dict[str, str]]:
    layer = {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
    layer |= {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    modules = _layers("vision.encoder.layers", layer) | {
        "v.patch_embd": "vision.embeddings.patch_embedding",
        "v.position_embd": "vision.embeddings.position_embedding",
        "v.post_ln": "vision.post_layernorm",
    }
    eps = source.metadata.number("vision.attention.layer_norm_epsilon")
    return source.vision | {"layer_norm_eps": eps, "hidden_act": "gelu_pytorch_tanh"}, modules


def _idefics3(source: _Source) -> _Layout:
    vision, modules = _siglip(source)
    scale = source.metadata.whole("vision.projector.scale_factor")
    longest = source.metadata.whole("vision.preproc_image_size", 4 * vision["image_size"])
    return _Layout(
        {"model_type": "idefics3", "vision_config": vision, "scale_factor": scale},
        {"size": {"longest_edge": longest}, "resample": LANCZOS},
        modules | {"mm.model.fc": "projector.modality_projection.proj"},
    )


def _gemma3(source: _Source) -> _Layout:
    vision, modules = _siglip(source)
    side = vision["image_size"] // vision["patch_size"] // source.metadata.whole("vision.projector.scale_factor", 4)
    modules |= {f"mm.{name}": f"projector.mm_{name}" for name in ("input_projection", "soft_emb_norm")}
    config = {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": side**2}
    return _Layout(config, {"resample": BILINEAR}, modules, {"soft_emb_norm": Conversion(added=1)})


def _gemma4(source: _Source) -> _Layout:
    stored, vision = source.stored, source.vision
    if "v.position_embd.weight" not in stored:
        raise ValueError("it lacks the tensor v.position_embd.weight")
    vision = vision | {
        "num_key_value_heads": vision["num_attention_heads"],
        "head_dim": vision["hidden_size"] // vision["num_attention_heads"],
        "rms_norm_eps": source.metadata.number("vision.attention.layer_norm_epsilon"),
        "pooling_kernel_size": source.metadata.whole("vision.projector.scale_factor", 3),
        "position_embedding_size": stored["v.position_embd.weight"].shape[1],
        "standardize": "v.std_bias" in stored,
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in stored,
    }
    layer = {f"attn_{part}": f"self_attn.{part[0]}_proj.linear" for part in ("q", "k", "v", "out")}
    layer |= {f"ffn_{part}": f"mlp.{part}_proj.linear" for part in ("gate", "up", "down")}
    layer |= {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
    layer |= {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
    layer |= {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    modules = _layers("vision.encoder.layers", layer) | {
        "v.patch_embd": "vision.patch_embedder.input_proj",
        "v.position_embd": "vision.patch_embedder.position_embedding_table",
        "v.std_bias": "vision.std_bias",
        "v.std_scale": "vision.std_scale",
        "mm.input_projection": "projector.embedding_projection",
    }
    # No file says so, but only the small models, which have embeddings for each layer, read an image causally.
    both_ways = None if source.text_config.get("hidden_size_per_layer_input") else "vision"
    config = {
        "model_type": "gemma4",
        "vision_config": vision,
        "text_config": {"use_bidirectional_attention": both_ways},
    }
    return _Layout(config, {}, modules)


def _qwen3vl(source: _Source) -> _Layout:
    metadata, vision = source.metadata, source.vision
    flags = metadata.items("vision.is_deepstack_layers", int) if metadata.has("vision.is_deepstack_layers") else []
    deep = [layer for layer, is_deep in enumerate(flags) if is_deep]
    vision = vision | {
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "spatial_merge_size": metadata.whole("vision.spatial_merge_size", 2),
        "num_position_embeddings": (vision["image_size"] // vision["patch_size"]) ** 2,
        "deepstack_visual_indexes": deep,
    }
    layer = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    modules = _layers("vision.blocks", layer | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}) | {
        "v.patch_embd": "vision.patch_embed.proj",
        "v.position_embd": "vision.pos_embed",
        "v.post_ln": "vision.merger.norm",
        "mm.0": "vision.merger.linear_fc1",
        "mm.2": "vision.merger.linear_fc2",
    }
    for index, number in enumerate(deep):
        for stored, module in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
            modules[f"v.deepstack.{number}.{stored}"] = f"vision.deepstack_merger_list.{index}.{module}"
    rope = {"rope_type": "default", "rope_theta": 1.0, "mrope_section": source.text.rope_sections[:3]}
    config = {"model_type": QWEN_TYPES[source.text.architecture], "vision_config": vision}
    token = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
    size = {
        "shortest_edge": metadata.whole("vision.image_min_pixels", 64 * token),
        "longest_edge": metadata.whole("vision.image_max_pixels", 16384 * token),
    }
    return _Layout(config | {"text_config": {"rope_parameters": rope}}, {"size": size, "resample": BICUBIC}, modules)


def _pixtral(source: _Source) -> _Layout:
    metadata, vision = source.metadata, source.vision
    if "mm.patch_merger.weight" not in source.stored:
        raise ValueError("it is Pixtral 12B's, which merges no patches")
    heads = vision["num_attention_heads"]
    dim = vision["hidden_size"] // heads
    activation = "gelu" if metadata.flag("use_gelu", False) else "silu"
    config = {
        "model_type": "mistral3",
        "vision_config": vision | {"model_type": "pixtral", "head_dim": dim, "hidden_act": activation},
        "spatial_merge_size": metadata.whole("vision.spatial_merge_size"),
    }
    layer = {f"attn_{part}": f"attention.{part[0]}_proj" for part in ("q", "k", "v", "out")}
    layer |= {f"ffn_{part}": f"feed_forward.{part}_proj" for part in ("gate", "up", "down")}
    modules = _layers("vision.transformer.layers", layer | {"ln1": "attention_norm", "ln2": "ffn_norm"}) | {
        "v.patch_embd": "vision.patch_conv",
        "v.pre_ln": "vision.ln_pre",
        "mm.input_norm": "projector.norm",
        "mm.patch_merger": "projector.patch_merger.merging_layer",
        "mm.1": "projector.linear_1",
        "mm.2": "projector.linear_2",
    }
    size = {"longest_edge": metadata.whole("vision.preproc_image_size", vision["image_size"])}
    halves = Conversion(rows=(Strided(0, (heads, 2, dim // 2), (dim, 1, 2)),))  # the file has RoPE's pairs side by side
    return _Layout(config, {"size": size, "resample": BICUBIC}, modules, {r"attn_[qk]\.": halves})


PROJECTORS: dict[str, tuple[Callable[[_Source], _Layout], tuple[str, ...]]] = {  # with the architectures of their texts
    "gemma3": (_gemma3, ("gemma3",)),
    "gemma4v": (_gemma4, ("gemma4",)),
    "idefics3": (_idefics3, ("llama",)),
    "pixtral": (_pixtral, ("llama", "mistral3")),
    "qwen3vl_merger": (_qwen3vl, tuple(QWEN_TYPES)),
}
