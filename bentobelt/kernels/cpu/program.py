"""A step as data: a list of operations, each of which splits into tasks that any thread may run."""

import numba
import numpy as np

from bentobelt.kernels.cpu.scalars import view

END, EMBED, GATHER, NORM, NARROW, LINEAR, GATED, STORE, ATTEND, SAMPLE = range(10)

# Addresses, with strides in bytes. An address of 0 means "none".
_FIELDS = (
    "code",
    "step",  # address of the STEP
    "rows",  # address of the row count, inside the STEP
    "x x_stride out out_stride",
    "depth width",  # columns in and out
    "kind weights bias add",  # `weights` is a matrix or a gain
    "heads kv_heads dim window rotary query_gain key_gain queries keys values",
    "draws masks mask_stride",
    "scratch scratch_stride",  # memory of each thread's own
)
OP = np.dtype([*((name, "i8") for name in " ".join(_FIELDS).split()), ("eps", "f4")], align=True)

# What changes from step to step: three counts, and the addresses of a Batch's arrays.
STEP_ARRAYS = ("tokens", "positions", "slots", "wanted", "runs", "tables")
STEP = np.dtype([(name, "i8") for name in ("row_count", "wanted_count", "run_count", *STEP_ARRAYS)], align=True)

op_at, step_at = view(numba.from_dtype(OP)), view(numba.from_dtype(STEP))
