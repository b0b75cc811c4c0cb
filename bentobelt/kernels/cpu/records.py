"""What the kernels read: a list of instructions, each of which splits into tasks that any thread may run."""

import numba
import numpy as np

from bentobelt.kernels.adapters import Segment, Site
from bentobelt.kernels.batch import SpanRows
from bentobelt.kernels.cpu.scalars import view

# The codes of the instructions
END, EMBED, COPY, NORM, TO_HALVES, TO_BYTES, LINEAR, STORE, ATTEND = range(9)
SAMPLE, ADD, SOFTCAP, LAYER_NORM, ACTIVATE, ATTEND_WITHIN, SHRINK, MULTIPLY, ROPE = range(9, 18)
CLAMP, JOIN, ROUTE, SORT, EXPERT_LINEAR, WEIGHTED_SUM, CONV, SCAN, INSERT, LIKELIEST = range(18, 28)

SILU, GELU_TANH, GELU, QUICK_GELU, SIGMOID, RELU, RELU2, SOFTMAX = range(1, 9)
ACTIVATIONS = {
    "silu": SILU,
    "gelu_tanh": GELU_TANH,
    "gelu": GELU,
    "quick_gelu": QUICK_GELU,
    "sigmoid": SIGMOID,
    "relu": RELU,
    "relu2": RELU2,
    "softmax": SOFTMAX,  # only for a router
}

# One instruction. Arrays are given by address, where 0 means "none", and strides are in bytes.
OP = np.dtype(
    [
        ("code", "i8"),
        ("step", "i8"),  # the address of the STEP
        ("rows", "i8"),  # the address of the row count, which changes from step to step
        ("x", "i8"),
        ("x_stride", "i8"),
        ("y", "i8"),  # a second input
        ("y_stride", "i8"),
        ("out", "i8"),
        ("out_stride", "i8"),
        ("width", "i8"),  # columns of `out`; for SAMPLE, LIKELIEST, TO_BYTES and SHRINK, of `x`
        ("scratch", "i8"),  # memory of each thread's own
        ("scratch_stride", "i8"),
        # Matrices and norms
        ("kind", "i8"),  # how the weights or the KV cache are stored: one of the kinds in `tile`
        ("tile", "i8"),  # the address of the function that reads them
        ("weights", "i8"),
        ("depth", "i8"),  # lines in each panel; for quantized weights, its inputs and their padding
        ("panel_bytes", "i8"),
        ("bias", "i8"),
        ("add", "i8"),  # whether the product is added to `out`
        ("activation", "i8"),  # one of ACTIVATIONS. A product that has one multiplies that of `out`
        ("eps", "f4"),
        ("scale", "f4"),
        ("low", "f4"),
        ("high", "f4"),
        ("shift", "f4"),
        # Quantized weights
        ("tile_rows", "i8"),  # 0 for any others
        ("input_bytes", "i8"),
        ("binary_scales", "i8"),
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
        ("adapter_tile", "i8"),
        ("on_logit_rows", "i8"),
        ("shrunk", "i8"),  # the `out` of the SHRINK before it
        ("shrunk_stride", "i8"),
        # Experts
        ("experts", "i8"),
        ("top_k", "i8"),
        ("normalizes", "i8"),
        ("groups", "i8"),
        ("top_groups", "i8"),
        ("pieces", "i8"),  # of a row of inputs: one for all its experts, or one for each
        ("piece_bytes", "i8"),
        # Recurrent layers
        ("states", "i8"),  # the layer's, in the first slot
        ("slot_bytes", "i8"),
        ("taps", "i8"),
        ("a_log", "i8"),
        ("skip", "i8"),
        ("beta", "i8"),
        ("beta_stride", "i8"),
        # Attention
        ("heads", "i8"),
        ("kv_heads", "i8"),
        ("threads", "i8"),
        ("is_latent", "i8"),
        ("dim", "i8"),
        ("value_dim", "i8"),
        ("rotary_dim", "i8"),
        ("window", "i8"),
        ("chunk_size", "i8"),
        ("softcap", "f4"),
        ("sinks", "i8"),
        ("rotary", "i8"),
        ("query_norm_weight", "i8"),
        ("key_norm_weight", "i8"),
        ("new_keys", "i8"),
        ("new_keys_stride", "i8"),
        ("new_values", "i8"),
        ("new_values_stride", "i8"),
        ("table", "i8"),  # which of a sequence's block tables the layer has
        ("page_bytes", "i8"),
        ("keys", "i8"),  # in the cache's first page
        ("values", "i8"),
        ("is_cross", "i8"),
        ("sees_whole_images", "i8"),
        ("is_causal", "i8"),  # in an encoder
        ("position_bias", "i8"),  # as in `ops.attend`
        ("reach", "i8"),
        # Copies
        ("gathers", "i8"),  # unless 0, by which of the step's lists of rows
        ("position_count", "i8"),  # unless 0, from a table of this many, by position
        ("column", "i8"),  # of the step's `image_features`
        # Sampling
        ("draws", "i8"),
        ("masks", "i8"),
        ("mask_stride", "i8"),
    ],
    align=True,
)

# What changes from step to step: counts, and the addresses of its arrays.
BY_SELECTED_ROWS, BY_PREVIOUS_ROWS = 1, 2
STEP = np.dtype(
    [
        ("row_count", "i8"),
        ("logit_row_count", "i8"),
        ("run_count", "i8"),
        ("prefix_group_count", "i8"),
        ("span_count", "i8"),
        ("segment_count", "i8"),
        ("logit_segment_count", "i8"),
        ("tokens", "i8"),
        ("positions", "i8"),
        ("slots", "i8"),
        ("selected_rows", "i8"),  # those that need logits
        ("previous_rows", "i8"),
        ("runs", "i8"),
        ("prefix_groups", "i8"),
        ("tables", "i8"),
        ("spans", "i8"),
        ("saves", "i8"),
        ("segments", "i8"),
        ("logit_segments", "i8"),
        # As in `StepImages`
        ("image_row_count", "i8"),
        ("image_rows", "i8"),
        ("image_features", "i8"),
        ("image_features_stride", "i8"),
        ("sees_until", "i8"),
    ],
    align=True,
)

# One row of `PackedStep.runs`, with the fields of `batch.Run`.
RUN = np.dtype([("first_row", "i4"), ("rows", "i4"), ("position", "i4"), ("table_start", "i4")], align=True)

# One row of `Attending.prefix_groups`, with the fields of `prefix_groups.PrefixGroup`.
PREFIX_GROUP = np.dtype([("first_run", "i4"), ("runs", "i4"), ("shared_blocks", "i4")], align=True)

SPAN = np.dtype([(name, "i4") for name in SpanRows._fields], align=True)

# Rows that go to one expert together. `first` is an index among the sorted pairs of a row and an expert.
EXPERT_BAND = np.dtype([("expert", "i4"), ("first", "i4"), ("rows", "i4")], align=True)

# Of one row's inputs in one step of a quantized product: their scale, their sum, and what the integer sums start from.
FACTORS = np.dtype([("scale", "f4"), ("sum", "f4"), ("start", "i4")], align=True)

# One query's softmax so far: its largest score, the sum of its weights, and how much the last tile has shrunk both the
# sum and the earlier weights. With a cache of integers, the query and that tile's weights have a scale each.
SOFTMAX_STATE = np.dtype([(name, "f4") for name in ("top", "total", "kept", "query_scale", "weight_scale")], align=True)

SITE = np.dtype([(name, "i8") for name in Site._fields], align=True)
SEGMENT = np.dtype([(name, "i8") for name in Segment._fields], align=True)  # its adapter is an address

PREFIX_GROUP_BYTES = PREFIX_GROUP.itemsize
FACTORS_BYTES = FACTORS.itemsize
OP_BYTES = OP.itemsize
RUN_BYTES = RUN.itemsize
SPAN_BYTES = SPAN.itemsize
EXPERT_BAND_BYTES = EXPERT_BAND.itemsize
SOFTMAX_STATE_BYTES = SOFTMAX_STATE.itemsize
SITE_BYTES = SITE.itemsize
SEGMENT_BYTES = SEGMENT.itemsize

prefix_group_at = view(numba.from_dtype(PREFIX_GROUP))
op_at = view(numba.from_dtype(OP))
step_at = view(numba.from_dtype(STEP))
factors_at = view(numba.from_dtype(FACTORS))
run_at = view(numba.from_dtype(RUN))
span_at = view(numba.from_dtype(SPAN))
expert_band_at = view(numba.from_dtype(EXPERT_BAND))
softmax_state_at = view(numba.from_dtype(SOFTMAX_STATE))
site_at = view(numba.from_dtype(SITE))
segment_at = view(numba.from_dtype(SEGMENT))
