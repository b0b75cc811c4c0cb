"""The two halves of LoRA. Each row is summed alone, in an order that only its adapter decides."""

from typing import Any

import numba

from bentobelt.kernels.adapters import RANK_MULTIPLE
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.program import SITE_BYTES, STRETCH_BYTES, site_at, step_at, stretch_at
from bentobelt.kernels.cpu.scalars import f32, floats, longs, read
from bentobelt.kernels.cpu.tile import ADD, FLOAT16, FLOAT32, Input, Output, Panel, line_bytes, multiply

SHARES = 2  # of a stretch's ranks, so that one stream has work for more than one thread


@kernel
def _stretch_count(op: Any) -> Any:
    step = step_at(op.step)
    return step.logit_stretch_count if op.on_logit_rows else step.stretch_count


@kernel
def _stretch(op: Any, index: int) -> Any:
    step = step_at(op.step)
    address = step.logit_stretches if op.on_logit_rows else step.stretches
    return stretch_at(address + index * STRETCH_BYTES)


@kernel
def task_count(op: Any) -> Any:
    return _stretch_count(op) * SHARES


@numba.njit(inline="always")
def _four_dots(kind: int, x: Any, a: int, inputs: int, out: Any) -> None:
    """Of x with four rows of a. A tile would be mostly padding, at the usual ranks."""
    first = f32(0)
    second = f32(0)
    third = f32(0)
    fourth = f32(0)
    for i in range(inputs):
        first += x[i] * read(kind, a, i)
        second += x[i] * read(kind, a, inputs + i)
        third += x[i] * read(kind, a, 2 * inputs + i)
        fourth += x[i] * read(kind, a, 3 * inputs + i)
    out[0] = first
    out[1] = second
    out[2] = third
    out[3] = fourth


@kernel
def shrink(op: Any, first: int, last: int) -> None:
    """out[row, rank] = x[row] . a[rank]. A task is a share of one stretch's ranks."""
    rank_bytes = op.width * line_bytes(op.adapter_kind) // WIDTH
    for task in range(first, last):
        index, share = divmod(task, SHARES)
        stretch = _stretch(op, index)
        site = site_at(stretch.adapter + op.site * SITE_BYTES)
        groups = site.ranks // RANK_MULTIPLE
        for group in range(groups * share // SHARES, groups * (share + 1) // SHARES):
            rank = group * RANK_MULTIPLE
            a = site.a + rank * rank_bytes
            for row in range(stretch.first_row, stretch.first_row + stretch.rows):
                x = floats(op.x + row * op.x_stride)
                out = floats(op.out + row * op.out_stride + rank * FLOAT_BYTES)
                if op.adapter_kind == FLOAT16:
                    _four_dots(FLOAT16, x, a, op.width, out)
                else:
                    _four_dots(FLOAT32, x, a, op.width, out)


@kernel
def expand(op: Any, first_row: int, rows: int, panel: int, product: Output) -> None:
    """Add to one panel's product for a band of rows."""
    for index in range(_stretch_count(op)):
        stretch = _stretch(op, index)
        start = max(first_row, stretch.first_row)
        stop = min(first_row + rows, stretch.first_row + stretch.rows)
        site = site_at(stretch.adapter + op.site * SITE_BYTES)
        if start < stop and panel < site.panels:
            first_rank = longs(site.first_ranks)[panel]
            shrunk = Input(op.shrunk + start * op.shrunk_stride + first_rank * FLOAT_BYTES, op.shrunk_stride)
            size = site.depth * line_bytes(op.adapter_kind)
            b = Panel(site.b + panel * size, site.depth, op.step, piece_stride=0, piece_depth=site.depth, ahead=size)
            out = Output(product.address + (start - first_row) * product.stride, product.stride, ADD)
            multiply(op.adapter_kind, stop - start, shrunk, b, out)
