"""The operations that use a matrix, and how operations become a program."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.adapters import MAX_SITE_RANKS
from bentobelt.kernels.cpu import program
from bentobelt.kernels.cpu.buffers import Operation, Rows
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.narrow.native import tile_for
from bentobelt.kernels.cpu.weights import MAX_INPUTS, PAIRED_KINDS, Matrix, Section

Fields: TypeAlias = dict[str, torch.Tensor | float | None]

SCRATCH_FLOATS = MAX_INPUTS  # for a row of inputs, which is more than a band of gates and ups


def embed(table: Matrix, scale: float) -> Operation:
    (section,) = table.sections
    fields = _weight_fields(section) | _input_fields(section)
    fields["scale"] = scale
    if section.plan:
        fields["tile"] = tile_for(section.plan.layout).look_up
    return Operation(program.EMBED, None, Rows(table.inputs, "row_count"), fields)


class Sites(NamedTuple):
    """Where adapters have their weights for a matrix: at a site for each of its sections, from the `first` on."""

    first: int
    kind: int  # of `tile`


def linear(x: Rows, matrix: Matrix, add_to: Rows | None, sites: Sites | None = None) -> list[Operation]:
    """A product for each section, after its inputs are rounded. The last operation's `out` is the result.

    A section writes whole panels, so it may run over into the next one's columns, which are written later.
    """
    if x.width != matrix.inputs or (add_to and (matrix.gate or add_to.width != matrix.outputs)):
        raise ValueError(f"rows of {x.width} do not fit a matrix of {matrix.outputs} by {matrix.inputs}")
    side_by_side = () if matrix.gate else matrix.sections[:-1]
    spare = WIDTH if any(section.outputs % WIDTH for section in side_by_side) else 0
    if add_to and add_to.spare < spare:
        (*operations, last) = linear(x, matrix, None, sites)
        return [*operations, last, add(last.out, add_to, scale=1)]

    operations = []
    shrunk = None
    if sites:
        shrunk = Rows(MAX_SITE_RANKS, x.count_field)
        operations.append(Operation(program.SHRINK, x, shrunk, _site_fields(x, sites, 0) | {"width": x.width}))
    rounded: dict[object, Rows] = {}
    out = add_to
    column = 0
    for index, section in enumerate(matrix.sections):
        rounding = _rounding(x, section)
        inputs = x
        if rounding:
            way = (section.kind, section.plan, section.transform)
            if way not in rounded:
                operations.append(rounding)
                rounded[way] = rounding.out
            inputs = rounded[way]
        fields = _weight_fields(section) | _input_fields(section)
        fields |= {"width": section.outputs, "bias": section.bias, "add": add_to is not None}
        if matrix.gate and index:
            fields["gate"] = program.GATES[matrix.gate]
        if sites:
            fields |= _site_fields(x, sites, index)
        result = Rows(matrix.outputs, x.count_field, spare)
        operations.append(Operation(program.LINEAR, inputs, result, fields, in_place=out, column=column, shrunk=shrunk))
        out = result
        if not matrix.gate:
            column += section.outputs
    return operations


def add(x: Rows, add_to: Rows, scale: float) -> Operation:
    return Operation(program.ADD, x, Rows(x.width, x.count_field), {"scale": scale}, in_place=add_to)


def _rounding(x: Rows, section: Section) -> Operation | None:
    if section.plan:
        steps = section.plan.counts.blocks * section.plan.counts.steps
        size = section.depth * tile_for(section.plan.layout).dot.input_bytes + steps * program.FACTORS_BYTES
        out = Rows(math.ceil(size / FLOAT_BYTES), x.count_field)
        return Operation(program.TO_BYTES, x, out, _input_fields(section) | {"width": x.width})
    if section.kind in PAIRED_KINDS:
        return Operation(program.TO_HALVES, x, Rows(x.width, x.count_field), _input_fields(section))
    return None


def _site_fields(x: Rows, sites: Sites, section: int) -> Fields:
    on_logit_rows = x.count_field == "logit_row_count"
    return {"site": sites.first + section, "adapter_kind": sites.kind, "on_logit_rows": on_logit_rows}


def _weight_fields(section: Section) -> Fields:
    fields: Fields = {"weights": section.panels, "panel_bytes": section.panels.shape[1]}
    if section.plan:
        fields["tile"] = tile_for(section.plan.layout).multiply
    return fields


def _input_fields(section: Section) -> Fields:
    """What the rounding of inputs and the product must agree on."""
    fields: Fields = {"kind": section.kind, "depth": section.depth, "rotation": 1}
    if section.plan:
        dot = tile_for(section.plan.layout).dot
        fields |= vars(section.plan.counts)
        fields |= {"tile_rows": dot.rows, "input_bytes": dot.input_bytes, "zero": section.plan.layout.zero - dot.shift}
    if section.transform:
        fields |= vars(section.transform)
    return fields


def encode(operations: Sequence[Operation], step: NDArray[np.void], scratch: torch.Tensor) -> NDArray[np.void]:
    """A program that lacks only its buffers. It holds addresses, so all that is given must outlive it."""
    ops = np.zeros(len(operations) + 1, program.OP)  # the last stays END
    for operation, op in zip(operations, ops, strict=False):
        op["code"] = operation.code
        op["step"] = step.ctypes.data
        op["rows"] = step[operation.out.count_field].ctypes.data
        op["width"] = operation.out.width
        op["scratch"] = scratch.data_ptr()
        op["scratch_stride"] = stride(scratch)
        for name, value in operation.fields.items():
            if isinstance(value, torch.Tensor):
                op[name] = value.data_ptr()
            elif value is not None:
                op[name] = value
    return ops


def link(operations: Sequence[Operation], ops: NDArray[np.void], buffers: dict[Rows, torch.Tensor]) -> None:
    """Give a program its buffers."""
    for index, operation in enumerate(operations):
        op = ops[index]
        out = buffers[operation.out]
        op["out"] = out.data_ptr() + operation.column * FLOAT_BYTES
        op["out_stride"] = stride(out)
        if operation.x is not None:
            x = buffers[operation.x]
            op["x"] = x.data_ptr()
            op["x_stride"] = stride(x)
        if operation.shrunk is not None:
            shrunk = buffers[operation.shrunk]
            op["shrunk"] = shrunk.data_ptr()
            op["shrunk_stride"] = stride(shrunk)


def scratch(threads: int, floats: int) -> torch.Tensor:
    """A row for each thread."""
    return pages(threads * round_up(floats, WIDTH) * FLOAT_BYTES).view(torch.float32).view(threads, -1)


def stride(rows: torch.Tensor) -> int:
    return rows.stride(0) * FLOAT_BYTES
