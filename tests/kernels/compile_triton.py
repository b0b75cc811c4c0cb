"""Compiles every Triton kernel for real GPUs. It is a script, since a process that interprets them cannot."""

import sys

import triton
from triton.backends.compiler import GPUTarget

from bentobelt.kernels.batch import RUN_FIELDS
from bentobelt.kernels.cuda import fused, lowrank
from bentobelt.kernels.cuda.attention import join_splits, paged_attention
from bentobelt.kernels.cuda.quantized import quantized_product
from bentobelt.kernels.cuda.sampling import cut_offs

KERNELS = (
    paged_attention,
    join_splits,
    cut_offs,
    quantized_product,
    fused.rms_norm,
    fused.gated,
    fused.rotate_and_store,
)
KERNELS += (lowrank.shrink, lowrank.expand)
TYPES = {  # every other argument points to the model's dtype
    **dict.fromkeys(("runs", "tables", "positions", "slots", "segments"), "*i64"),
    **dict.fromkeys(("window", "chunk_size", "rows", "outputs", "splits", "vocabulary", "site"), "i32"),
    **dict.fromkeys(("scales", "offsets", "levels", "bias", "key_scales", "value_scales"), "*fp32"),
    **dict.fromkeys(("scale_multipliers", "offset_multipliers"), "*i8"),
    **dict.fromkeys(("partial_sums", "partial_weights", "weights", "targets", "bounds", "shrunk"), "*fp32"),
    "codes": "*u8",
    **dict.fromkeys(("norm_weight", "rotary", "query_norm_weight", "key_norm_weight"), "*fp32"),
    **dict.fromkeys(("eps", "scale", "softcap", "zero"), "fp32"),
}
CONSTANTS = {
    **dict.fromkeys(("DIM", "WIDTH", "KEY_DIM", "VALUE_DIM", "KEY_WIDTH", "VALUE_WIDTH"), 128),
    "HEADS": 32,
    "MAX_SPLITS": 32,
    "KV_HEADS": 8,
    "BLOCK_SIZE": 16,
    "PAGE_STRIDE": 2**20,
    **dict.fromkeys(("QUERY_STRIDE", "KEY_STRIDE", "VALUE_STRIDE"), 6144),
    "RUN_FIELDS": RUN_FIELDS,
    "TILE_POSITIONS": 64,
    "ROTARY_DIM": 96,
    "NORMS": True,
    "GELU": True,
    "INPUTS": 4096,
    "SCALE_SPAN": 256,
    "TILE_INPUTS": 128,
    "PIECE": 32,
    "SPLITS": 8,
}
FLAGS = ("CAPPED", "SINKS", "INT8", "NIBBLES", "OFFSETS", "MULTIPLIERS", "BIAS", "ADDS", "SPLIT", "COUNTS")
TILES = ("TILE_QUERIES", "TILE_ROWS", "TILE_OUTPUTS")
CASES = {
    "*bf16": CONSTANTS | dict.fromkeys(FLAGS, False) | dict.fromkeys(TILES, 64) | {"LEVELS": "e4m3"},
    "*fp16": CONSTANTS | dict.fromkeys(FLAGS, True) | dict.fromkeys(TILES, 16) | {"LEVELS": "table"},
}


def check(kernel, architecture, dtype):
    case = CASES[dtype] | {"GROUP": 32 if kernel is quantized_product else 4}
    types = TYPES | (dict.fromkeys(("keys", "values"), "*i8") if case["INT8"] else {})
    constants = {name: case[name] for name in kernel.arg_names if name.isupper()}
    signature = {name: "constexpr" if name in constants else types.get(name, dtype) for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    built = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_stages": 2})
    assert built.asm["cubin"]
    assert built.metadata.shared < 100_000


if __name__ == "__main__":
    for kernel in KERNELS:
        check(kernel, int(sys.argv[1]), sys.argv[2])
