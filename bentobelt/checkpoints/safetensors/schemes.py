"""What a checkpoint's config says of its quantization.

Which modules are quantized is not read from here. Configs name them in many ways, and the tensors show it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

Layout: TypeAlias = Literal["awq", "gptq", "scaled", "mxfp4"]
Json: TypeAlias = dict[str, Any]
ALL = 0


class Block(NamedTuple):
    """The weights that share a scale."""

    rows: int
    columns: int


PER_TENSOR = Block(ALL, ALL)
PER_ROW = Block(1, ALL)
FP8_BLOCK = Block(128, 128)
NVFP4_BLOCK = Block(1, 16)
MX_BLOCK = Block(1, 32)

MODELOPT_BLOCKS = {
    "FP8": PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": PER_ROW,
    "FP8_PB_WO": FP8_BLOCK,
    "FP8_BLOCK_SCALES": FP8_BLOCK,
    "NVFP4": NVFP4_BLOCK,
    "W4A16_NVFP4": NVFP4_BLOCK,
}
COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
COMPRESSED_BITS = {"int": (2, 3, 4, 5, 6, 7, 8), "float": (4, 8)}
FUSED_TRANSFORMS = ("weight_input", "weight_output")  # these are already in the weights
REORDERINGS = ("group", "dynamic", True)  # with any other `actorder`, the columns are stored in order
GPTQ_BITS = (2, 3, 4, 8)
GPTQ_FORMATS = ("gptq", "gptq_v2")


@dataclass(frozen=True)
class Scheme:
    label: str
    layout: Layout
    blocks: tuple[Block, ...]  # a matrix has one of these
    bits: tuple[int, ...] = ()  # and one of these, if it is of integers
    needs_zero_points: bool = False  # every matrix of integers has them
    needs_column_groups: bool = False  # every matrix with several groups says which columns are in each
    has_lowered_zeros: bool = False  # as in GPTQ's first version
    is_early_gptqmodel: bool = False  # written by GPTQModel before 7.0, which lowered those of 3 bits in its own way
    has_fp8: bool = False

    def stored_and_held_bits(self) -> tuple[float, float]:
        """As in `Quantization`. A file's scale takes a byte or more. A device's takes two, and an offset two more."""
        has_fp4 = NVFP4_BLOCK in self.blocks or not (self.bits or self.has_fp8)
        bits = min(*self.bits, 4 if has_fp4 else 8, 8)
        block = min((each for each in self.blocks if each.columns), key=lambda each: each.columns, default=None)
        scales = 1 / block.columns if block else 0
        shared_by = (block.rows if block else 1) or math.inf
        return bits + 8 * scales / shared_by, (8 if bits == 7 else max(4, bits)) + (32 if self.bits else 16) * scales


def read_scheme(read_json: Callable[[str], Any]) -> Scheme | None:
    """None for floats, or for a method that we do not read. ValueError for a variant that we cannot honour."""
    try:
        described = _described(read_json)
        read = METHODS.get(_word(described.get("quant_method")))
        return read(described) if read else None
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its quantization config is malformed: {error!r}") from None


def _described(read_json: Callable[[str], Any]) -> Json:
    config = read_json("config.json") or {}
    text_config = config.get("text_config") or {}
    described: Json = (
        config.get("quantization_config")
        or text_config.get("quantization_config")
        or config.get("compression_config")
        or {}
    )
    method = _word(described.get("quant_method"))
    if method == "gptq":  # only its own file may tell the version
        return (read_json("quantize_config.json") or {}) | described
    if method:
        return described
    if modelopt := read_json("hf_quant_config.json"):
        return {"quant_method": "modelopt", **modelopt}
    if gptq := read_json("quantize_config.json"):
        return {"quant_method": "gptq", **gptq}
    awq = read_json("quant_config.json") or {}
    return {"quant_method": "awq", **awq} if "w_bit" in awq else {}


def _awq(described: Json) -> Scheme:
    version = _word(described.get("version") or described.get("format") or "gemm")
    if described.get("backend") == "llm-awq":
        version = "llm-awq"
    _require("AWQ", "version", version, ("gemm",))
    _require("AWQ", "bits", described.get("bits", described.get("w_bit", 4)), (4,))
    block = _group(described.get("group_size", described.get("q_group_size", 128)))
    return Scheme("AWQ", "awq", (block,), bits=(4,), needs_zero_points=described.get("zero_point", True))


def _gptq(described: Json) -> Scheme:
    version = _word(described.get("checkpoint_format") or described.get("format") or "gptq")
    if described.get("is_marlin_format"):
        version = "marlin"
    _require("GPTQ", "format", version, GPTQ_FORMATS)
    _require("GPTQ", "pack_dtype", described.get("pack_dtype") or "int32", ("int32",))
    _forbid("GPTQ", described, "rotation", "adapter")
    general: Json = {"bits": described.get("w_bit"), "group_size": -1} | described
    overrides = (described.get("dynamic") or {}).values()
    variants = [general, *(general | (override or {}) for override in overrides)]
    for variant in variants:
        _require("GPTQ", "bits", variant["bits"], GPTQ_BITS)
    return Scheme(
        label="GPTQ",
        layout="gptq",
        blocks=tuple(_group(variant["group_size"]) for variant in variants),
        bits=tuple(int(variant["bits"]) for variant in variants),
        needs_zero_points=True,
        needs_column_groups=all(variant.get("desc_act") for variant in variants),
        has_lowered_zeros=version == "gptq",
        is_early_gptqmodel=bool(re.search(r"gptqmodel:[0-6]\.", str((described.get("meta") or {}).get("quantizer")))),
    )


def _fp8(described: Json) -> Scheme:
    _require("FP8", "fmt", described.get("fmt") or "e4m3", ("e4m3",))
    _require("FP8", "expert_dtype", described.get("expert_dtype") or "fp8", ("fp8",))
    block = _block(described.get("weight_block_size") or FP8_BLOCK)
    return Scheme("FP8", "scaled", (block, PER_ROW, PER_TENSOR), has_fp8=True)


def _modelopt(described: Json) -> Scheme:
    described = described.get("quantization") or described
    label = described.get("quant_algo")
    algorithms: list[Any] = [label]
    if label == "MIXED_PRECISION":
        algorithms = [layer["quant_algo"] for layer in described["quantized_layers"].values()]
    for algorithm in algorithms:
        _require("ModelOpt", "quant_algo", algorithm, tuple(MODELOPT_BLOCKS))
    blocks = tuple(dict.fromkeys(MODELOPT_BLOCKS[each] for each in algorithms))
    return Scheme(f"ModelOpt {label}", "scaled", blocks, has_fp8=any("FP8" in each for each in algorithms))


def _compressed_tensors(described: Json) -> Scheme:
    label = "compressed-tensors"
    sparsity = described.get("sparsity_config") or {}
    _require(label, "sparsity format", sparsity.get("format", "dense"), ("dense",))
    _forbid(label, described, "moe_sparsity_config")
    for transform in (described.get("transform_config") or {}).get("config_groups", {}).values():
        for target in transform["apply"]:
            _require(label, "a transform at", target["location"], FUSED_TRANSFORMS)

    groups = [group for group in (described.get("config_groups") or {}).values() if group.get("weights")]
    blocks = []
    integers = []
    float_bits = set()
    for group in groups:
        weights = {"type": "int", "num_bits": 8, "symmetric": True} | group["weights"]
        _require(label, "format", group.get("format") or described.get("format"), COMPRESSED_FORMATS)
        _require(label, "type", weights["type"], tuple(COMPRESSED_BITS))
        _require(label, "num_bits", weights["num_bits"], COMPRESSED_BITS[weights["type"]])
        blocks.append(_compressed_block(weights))
        if weights["type"] == "int":
            integers.append(weights)
        else:
            _require(label, "floats and symmetric", weights["symmetric"], (True,))
            float_bits.add(weights["num_bits"])
    return Scheme(
        label=label,
        layout="scaled",
        blocks=tuple(blocks),
        bits=tuple(int(weights["num_bits"]) for weights in integers),
        needs_zero_points=not any(weights["symmetric"] for weights in integers),
        needs_column_groups=all(group["weights"].get("actorder") in REORDERINGS for group in groups),
        has_fp8=8 in float_bits,
    )


def _compressed_block(weights: Json) -> Block:
    if weights.get("block_structure"):
        return _block(weights["block_structure"])
    if weights.get("group_size"):
        return _group(weights["group_size"])
    strategy = weights.get("strategy") or "tensor"
    _require("compressed-tensors", "strategy", strategy, ("tensor", "channel"))
    return PER_ROW if strategy == "channel" else PER_TENSOR


METHODS: dict[str, Callable[[Json], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: Scheme("MXFP4", "mxfp4", (MX_BLOCK,)),
}


def _group(size: Any) -> Block:
    return PER_ROW if size == -1 else _block([1, size])


def _block(sizes: Any) -> Block:
    if len(sizes) != len(Block._fields) or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"its quantization config gives a scale to blocks of {sizes!r}, which is no size")
    return Block(*sizes)


def _word(value: Any) -> str:
    return str(value or "").lower()


def _require(method: str, field: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise ValueError(f"it is quantized as {method} with {field} {value!r}, which is not supported (only {choices})")


def _forbid(method: str, described: Json, *fields: str) -> None:
    for field in fields:
        if described.get(field):
            raise ValueError(f"it is quantized as {method} with {field!r} set, which is not supported")
