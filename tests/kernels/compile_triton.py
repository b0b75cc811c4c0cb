"""Compiles every Triton kernel for real GPUs. It is a script, since a process that interprets them cannot."""

import sys

import triton
from triton.backends.compiler import GPUTarget

from bentobelt.kernels.batch import RUN_FIELDS
from bentobelt.kernels.cuda import experts, fused, lowrank, recurrent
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
KERNELS += (lowrank.shrink, lowrank.expand, experts.sort_pairs, experts.expert_product, recurrent.conv, recurrent.scan)
TYPES = {  # every other argument points to the model's dtype
    **dict.fromkeys(
        ("runs", "tables", "positions", "slots", "segments", "chosen", "pairs", "extents", "spans", "saves"), "*i64"
    ),
    **dict.fromkeys(
        ("window", "chunk_size", "rows", "outputs", "splits", "vocabulary", "site", "pair_count", "is_by_pair"), "i32"
    ),
    **dict.fromkeys(("scales", "offsets", "levels", "bias", "key_scales", "value_scales"), "*fp32"),
    **dict.fromkeys(("scale_multipliers", "offset_multipliers"), "*i8"),
    **dict.fromkeys(("partial_sums", "partial_weights", "weights", "targets", "bounds", "shrunk"), "*fp32"),
    **dict.fromkeys(("conv_weight", "states", "a_log", "dt_bias", "skip"), "*fp32"),
    "codes": "*u8",
    "sees_until": "*i64",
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
    **dict.fromkeys(("QUERY_STRIDE", "KEY_STRIDE", "VALUE_STRIDE", "X_STRIDE", "OUT_STRIDE"), 6144),
    **dict.fromkeys(("DT_STRIDE", "BETA_STRIDE", "TILE_COLUMNS"), 32),
    "SLOT_STRIDE": 2**25,
    "TAPS": 4,
    "PAIRS_A_ROW": 8,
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
FLAGS += ("LATENT", "SILU", "DELTA", "CROSS", "AHEAD")
TILES = ("TILE_QUERIES", "TILE_ROWS", "TILE_OUTPUTS")
CASES = {
    "*bf16": CONSTANTS | dict.fromkeys(FLAGS, False) | dict.fromkeys(TILES, 64) | {"LEVELS": "e4m3", "REACH": 0},
    "*fp16": CONSTANTS | dict.fromkeys(FLAGS, True) | dict.fromkeys(TILES, 16) | {"LEVELS": "table", "REACH": 128},
}


LATENT = {
    "KEY_DIM": 576,
    "KEY_WIDTH": 1024,
    "VALUE_DIM": 512,
    "VALUE_WIDTH": 512,
    "TILE_POSITIONS": 16,
    "TILE_QUERIES": 16,
}


def check(kernel, architecture, dtype, stages=2, **changes):
    case = CASES[dtype] | {"GROUP": 32 if kernel in (quantized_product, experts.expert_product) else 4} | changes
    types = TYPES | (dict.fromkeys(("keys", "values"), "*i8") if case["INT8"] else {})
    if case["LEVELS"] == "floats":
        types = types | {"codes": dtype}
    constants = {name: case[name] for name in kernel.arg_names if name.isupper()}
    signature = {name: "constexpr" if name in constants else types.get(name, dtype) for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    built = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_stages": stages})
    assert built.asm["cubin"]
    assert built.metadata.shared < 100_000


if __name__ == "__main__":
    for kernel in KERNELS:
        check(kernel, int(sys.argv[1]), sys.argv[2])
    check(paged_attention, int(sys.argv[1]), sys.argv[2], stages=1, **LATENT)
    check(experts.expert_product, int(sys.argv[1]), sys.argv[2], LEVELS="floats", NIBBLES=False)
