"""A step as data: a list of operations, each of which splits into tasks that any thread may run."""

import numba
import numpy as np

from bentobelt.kernels.adapters import Site, Stretch
from bentobelt.kernels.cpu.scalars import view

# The codes of the operations
END = 0
EMBED = 1
GATHER = 2
NORM = 3
TO_HALVES = 4
TO_BYTES = 5
LINEAR = 6
STORE = 7
ATTEND = 8
SAMPLE = 9
ADD = 10
SOFTCAP = 11
LAYER_NORM = 12
GELU = 13
ATTEND_WITHIN = 14
SHRINK = 15

GATES = {"silu": 1, "gelu_tanh": 2}
SILU = GATES["silu"]

# One operation. Arrays are given by address, where 0 means "none", and strides are in bytes.
OP = np.dtype(
    [
        ("code", "i8"),
        ("step", "i8"),  # the address of the STEP
        ("rows", "i8"),  # the address of the row count, which changes from step to step
        ("x", "i8"),
        ("x_stride", "i8"),
        ("out", "i8"),
        ("out_stride", "i8"),
        ("width", "i8"),  # columns of `out`; for SAMPLE, TO_BYTES and SHRINK, of `x`
        ("scratch", "i8"),  # memory of each thread's own
        ("scratch_stride", "i8"),
        # Matrices and norms
        ("kind", "i8"),  # how the weights or the KV cache are stored: one of the kinds in `tile`
        ("weights", "i8"),
        ("depth", "i8"),  # lines in each panel; for narrow weights, its inputs and their padding
        ("panel_bytes", "i8"),
        ("bias", "i8"),
        ("add", "i8"),  # whether the product is added to `out`
        ("gate", "i8"),  # one of GATES, if the product is to multiply the activation of `out`
        ("eps", "f4"),
        ("scale", "f4"),
        # Narrow weights
        ("tile", "i8"),  # the address of the function that reads them
        ("tile_rows", "i8"),
        ("input_bytes", "i8"),
        ("zero", "i8"),
        ("blocks", "i8"),
        ("steps", "i8"),
        ("chunks", "i8"),
        ("order", "i8"),
        ("balance", "i8"),
        ("rotation", "i8"),
        # Adapters
        ("site", "i8"),
        ("adapter_kind", "i8"),
        ("on_logit_rows", "i8"),
        ("shrunk", "i8"),  # the `out` of the SHRINK before it
        ("shrunk_stride", "i8"),
        # Attention
        ("heads", "i8"),
        ("kv_heads", "i8"),
        ("dim", "i8"),
        ("value_dim", "i8"),
        ("rotary_dim", "i8"),
        ("window", "i8"),
        ("segment", "i8"),
        ("softcap", "f4"),
        ("sinks", "i8"),
        ("rotary", "i8"),
        ("query_norm_weight", "i8"),
        ("key_norm_weight", "i8"),
        ("keys", "i8"),
        ("values", "i8"),
        # Encoders
        ("scatters", "i8"),
        ("position_bias", "i8"),  # [heads, bias_side, bias_side]
        ("bias_side", "i8"),
        # Sampling
        ("draws", "i8"),
        ("masks", "i8"),
        ("mask_stride", "i8"),
    ],
    align=True,
)

# What changes from step to step: counts, and the addresses of a PackedStep's arrays, its cohorts and its stretches.
STEP = np.dtype(
    [
        ("row_count", "i8"),
        ("logit_row_count", "i8"),
        ("cohort_count", "i8"),
        ("stretch_count", "i8"),
        ("logit_stretch_count", "i8"),
        ("tokens", "i8"),
        ("positions", "i8"),
        ("slots", "i8"),
        ("logit_rows", "i8"),
        ("runs", "i8"),
        ("cohorts", "i8"),
        ("tables", "i8"),
        ("stretches", "i8"),
        ("logit_stretches", "i8"),
    ],
    align=True,
)

# One row of `PackedStep.runs`, with the fields of `batch.Run`.
RUN = np.dtype([("first_row", "i4"), ("rows", "i4"), ("position", "i4"), ("table_start", "i4")], align=True)

# One row of `Attending.cohorts`, with the fields of `cohorts.Cohort`.
COHORT = np.dtype([("first_run", "i4"), ("runs", "i4"), ("shared_blocks", "i4")], align=True)

# Of one row's inputs in one step of a narrow product: their scale, their sum, and what the integer sums start from.
FACTORS = np.dtype([("scale", "f4"), ("sum", "f4"), ("start", "i4")], align=True)

SITE = np.dtype([(name, "i8") for name in Site._fields], align=True)
STRETCH = np.dtype([(name, "i8") for name in Stretch._fields], align=True)  # its adapter is an address

COHORT_BYTES = COHORT.itemsize
FACTORS_BYTES = FACTORS.itemsize
OP_BYTES = OP.itemsize
RUN_BYTES = RUN.itemsize
SITE_BYTES = SITE.itemsize
STRETCH_BYTES = STRETCH.itemsize

cohort_at = view(numba.from_dtype(COHORT))
op_at = view(numba.from_dtype(OP))
step_at = view(numba.from_dtype(STEP))
factors_at = view(numba.from_dtype(FACTORS))
run_at = view(numba.from_dtype(RUN))
site_at = view(numba.from_dtype(SITE))
stretch_at = view(numba.from_dtype(STRETCH))
