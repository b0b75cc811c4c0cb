"""Compiles every Triton kernel for real GPUs. It is a script, since a process that interprets them cannot."""

import triton
from triton.backends.compiler import GPUTarget

from bentobelt.kernels.batch import RUN_FIELDS
from bentobelt.kernels.cuda import fused
from bentobelt.kernels.cuda.attention import paged_attention

KERNELS = (paged_attention, fused.rms_norm, fused.gated, fused.rotate_and_store)
TYPES = {  # every other argument points to the model's dtype
    **dict.fromkeys(("runs", "tables", "positions", "slots"), "*i64"),
    **dict.fromkeys(("window", "segment"), "i32"),
    **dict.fromkeys(("norm_weight", "rotary", "query_norm_weight", "key_norm_weight"), "*fp32"),
    **dict.fromkeys(("eps", "scale", "softcap"), "fp32"),
}
CONSTANTS = {
    **dict.fromkeys(("DIM", "WIDTH", "KEY_DIM", "VALUE_DIM", "KEY_WIDTH", "VALUE_WIDTH"), 128),
    "HEADS": 32,
    "KV_HEADS": 8,
    "GROUP": 4,
    "BLOCK_SIZE": 16,
    "RUN_FIELDS": RUN_FIELDS,
    "TILE_POSITIONS": 64,
    "ROTATES": True,
    "NORMS": True,
    "GELU": True,
}
CASES = {
    "*bf16": CONSTANTS | {"TILE_QUERIES": 64, "CAPPED": False, "SINKS": False},
    "*fp16": CONSTANTS | {"TILE_QUERIES": 16, "CAPPED": True, "SINKS": True},
}


def check(kernel, architecture, dtype):
    constants = {name: CASES[dtype][name] for name in kernel.arg_names if name.isupper()}
    signature = {name: "constexpr" if name in constants else TYPES.get(name, dtype) for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    built = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_stages": 2})
    assert built.asm["cubin"]
    assert built.metadata.shared < 100_000


if __name__ == "__main__":
    for architecture in (80, 90):
        for dtype in CASES:
            for kernel in KERNELS:
                check(kernel, architecture, dtype)
