"""The two halves of LoRA. Each row is summed alone, in an order that only its adapter decides.

A segment has at most TALL rows.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, FLOAT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.records import SEGMENT_BYTES, SITE_BYTES, segment_at, site_at, step_at
from bentobelt.kernels.cpu.scalars import longs, prefetch
from bentobelt.kernels.cpu.tile import ADD, REPLACE, Input, Output, line_bytes, multiply, multiply_rows, whole_panel

SHARES = 2  # of a segment's panels, so that one stream has work for more than one thread
AHEAD = 2048  # bytes to prefetch while shrinking


def in_panels(a: Tensor) -> Tensor:
    """[ranks, inputs] as `shrink` reads it: padded to whole panels, each of which is [inputs, WIDTH] in memory."""
    padded = functional.pad(a, (0, 0, 0, -len(a) % WIDTH))
    return padded.view(-1, WIDTH, a.shape[1]).transpose(1, 2).reshape(padded.shape)


@kernel
def _segment_count(op: Any) -> Any:
    step = step_at(op.step)
    return step.logit_segment_count if op.on_logit_rows else step.segment_count


@kernel
def _segment(op: Any, index: int) -> Any:
    step = step_at(op.step)
    address = step.logit_segments if op.on_logit_rows else step.segments
    return segment_at(address + index * SEGMENT_BYTES)


@kernel
def task_count(op: Any) -> Any:
    return _segment_count(op) * SHARES


@kernel
def shrink(op: Any, first: int, last: int) -> None:
    """out[rows, ranks] = x[rows, inputs] @ a. A task is a share of one segment's panels."""
    size = op.width * line_bytes(op.adapter_kind)
    for task in range(first, last):
        index, share = divmod(task, SHARES)
        segment = _segment(op, index)
        site = site_at(segment.adapter + op.site * SITE_BYTES)
        panels = site.ranks // WIDTH
        x = Input(op.x + segment.first_row * op.x_stride, op.x_stride)
        first_out = op.out + segment.first_row * op.out_stride
        for panel in range(panels * share // SHARES, panels * (share + 1) // SHARES):
            a = whole_panel(op, site.a + panel * size, op.width, AHEAD)
            out = Output(first_out + panel * WIDTH * FLOAT_BYTES, op.out_stride, REPLACE)
            multiply(op.adapter_tile, op.adapter_kind, segment.rows, x, a, out)


@kernel
def prefetch_expansion(op: Any, first_row: int, rows: int, panel: int) -> None:
    """What `expand` will read, so that it arrives during the base model's product."""
    for index in range(_segment_count(op)):
        segment = _segment(op, index)
        if first_row - segment.rows < segment.first_row < first_row + rows:
            site = site_at(segment.adapter + op.site * SITE_BYTES)
            size = site.depth * line_bytes(op.adapter_kind)
            for offset in range(0, size, CACHE_LINE_BYTES):
                prefetch(site.b + panel * size + offset)


@kernel
def expand(op: Any, first_row: int, rows: int, panel: int, product: Output) -> None:
    """Add to one panel's product for a band of rows."""
    for index in range(_segment_count(op)):
        segment = _segment(op, index)
        start = max(first_row, segment.first_row)
        stop = min(first_row + rows, segment.first_row + segment.rows)
        site = site_at(segment.adapter + op.site * SITE_BYTES)
        if start < stop and panel < site.panels:
            first_rank = longs(site.first_ranks)[panel]
            shrunk = Input(op.shrunk + start * op.shrunk_stride + first_rank * FLOAT_BYTES, op.shrunk_stride)
            size = site.depth * line_bytes(op.adapter_kind)
            b = whole_panel(op, site.b + panel * size, site.depth, ahead=size)
            out = Output(product.address + (start - first_row) * product.stride, product.stride, ADD)
            multiply_rows(op.adapter_tile, stop - start, line_bytes(op.adapter_kind), shrunk, b, out)
