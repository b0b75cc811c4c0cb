"""Which kernel runs an instruction's tasks. The kernels are in two halves, so that two cores can compile them."""

from typing import Any

import numba

from bentobelt.kernels.cpu import (
    activations,
    attention,
    dense,
    encoding,
    experts,
    linear,
    lowrank,
    records,
    recurrent,
    rounding,
    routing,
    sampling,
    storing,
)
from bentobelt.kernels.cpu.isa import kernel
from bentobelt.kernels.cpu.records import op_at, step_at
from bentobelt.kernels.cpu.scalars import longs


@kernel
def count(op: Any) -> Any:
    rows = longs(op.rows)[0]
    if op.code == records.LINEAR:
        return linear.task_count(op, rows)
    if op.code == records.ATTEND:
        return step_at(op.step).prefix_group_count * op.heads // attention.heads_per_task(op)
    if op.code == records.ATTEND_WITHIN:
        return step_at(op.step).prefix_group_count * op.kv_heads
    if op.code == records.SHRINK:
        return lowrank.task_count(op)
    if op.code == records.EXPERT_LINEAR:
        return experts.task_count(op)
    if op.code == records.SORT:
        return 1
    if op.code == records.INSERT:
        return step_at(op.step).image_row_count
    if op.code == records.CONV:
        return recurrent.conv_task_count(op)
    if op.code == records.SCAN:
        return step_at(op.step).span_count * op.heads
    return rows


@numba.njit(inline="always")
def run_on_rows(op: Any, first: int, last: int, scratch: int) -> bool:
    """Those that take each row alone. False for any other."""
    if op.code == records.LINEAR:
        linear.linear(op, longs(op.rows)[0], first, last, scratch)
    elif op.code == records.NORM:
        dense.norm(op, first, last)
    elif op.code == records.TO_HALVES:
        rounding.to_halves(op, first, last)
    elif op.code == records.TO_BYTES:
        rounding.to_bytes(op, longs(op.rows)[0], first, last, scratch)
    elif op.code == records.SHRINK:
        lowrank.shrink(op, first, last)
    elif op.code == records.ADD:
        dense.add(op, first, last)
    elif op.code == records.SOFTCAP:
        dense.softcap(op, first, last)
    elif op.code == records.COPY:
        dense.copy(op, first, last)
    elif op.code == records.EMBED:
        dense.embed(op, first, last, scratch)
    elif op.code == records.LAYER_NORM:
        dense.layer_norm(op, first, last)
    elif op.code == records.ACTIVATE:
        activations.activate(op, first, last)
    elif op.code == records.MULTIPLY:
        dense.multiply_rows(op, first, last)
    elif op.code == records.EXPERT_LINEAR:
        experts.expert_linear(op, longs(op.rows)[0], first, last, scratch)
    elif op.code == records.ROUTE:
        routing.route(op, first, last, scratch)
    elif op.code == records.SORT:
        experts.sort(op, longs(op.rows)[0], scratch)
    elif op.code == records.WEIGHTED_SUM:
        routing.weighted_sum(op, first, last)
    elif op.code == records.CLAMP:
        dense.clamp(op, first, last)
    elif op.code == records.JOIN:
        dense.join(op, first, last)
    elif op.code == records.INSERT:
        dense.insert_images(op, first, last)
    elif op.code == records.SAMPLE:
        sampling.sample(op, first, last, scratch)
    elif op.code == records.LIKELIEST:
        sampling.likeliest(op, first, last)
    else:
        return False
    return True


def run_on_sequences(address: int, first: int, last: int, scratch: int, unknown_code: int) -> None:
    """The others. A kernel cannot raise, so a code that has no branch is written to the last address."""
    op = op_at(address)
    if op.code == records.STORE:
        storing.store(op, first, last, scratch)
    elif op.code == records.ATTEND:
        attention.attend(op, first, last, scratch)
    elif op.code == records.ROPE:
        storing.rope(op, first, last, scratch)
    elif op.code == records.ATTEND_WITHIN:
        encoding.attend_within(op, first, last, scratch)
    elif op.code == records.CONV:
        recurrent.conv(op, first, last, scratch)
    elif op.code == records.SCAN:
        recurrent.scan(op, first, last, scratch)
    else:
        longs(unknown_code)[0] = op.code
