"""The instructions that use a matrix or the KV cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bentobelt.kernels.adapters import MAX_SITE_RANKS
from bentobelt.kernels.cpu import experts, records, tile
from bentobelt.kernels.cpu.buffers import Fields, Instruction, Rows
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH
from bentobelt.kernels.cpu.kv import CpuCache
from bentobelt.kernels.cpu.quantized.emitter import tile_for
from bentobelt.kernels.cpu.weights import PAIRED_KINDS, Matrix, Section


class Sites(NamedTuple):
    """Where adapters have their weights for a matrix: at a site for each of its sections, from the `first` on."""

    first: int
    kind: int  # of `tile`


def embed(table: Matrix, scale: float) -> Instruction:
    (section,) = table.sections
    fields = _weight_fields(section) | _input_fields(section)
    fields["scale"] = scale
    if section.plan:
        fields["tile"] = tile_for(section.plan.layout).library.address("look_up")
    return Instruction(records.EMBED, Rows(table.inputs), fields)


def attend(cache: CpuCache, layer: int, inputs: Sequence[Rows], more: Fields) -> list[Instruction]:
    """`inputs` are as in `nodes.Attend`."""
    shape = cache.layout.layers[layer].cache
    heads = inputs[0].width // shape.key_dim
    fields = cache.fields(layer, heads) | more
    scratch = cache.scratch_floats(layer, heads)
    by_kv_head = Rows(inputs[0].width)
    stored: Fields = dict(zip(("x", "new_keys", "new_values"), inputs, strict=False))
    return [
        Instruction(records.STORE, by_kv_head, fields | stored),
        Instruction(records.ATTEND, Rows(heads * shape.value_dim), fields | {"x": by_kv_head}, scratch_floats=scratch),
    ]


def attend_across(cache: CpuCache, layer: int, queries: Rows, more: Fields) -> list[Instruction]:
    return attend(cache, layer, [queries], more | {"is_cross": 1, "table": len(cache.layout.windows)})


def store(cache: CpuCache, layer: int, keys: Rows, values: Rows) -> Instruction:
    return Instruction(records.STORE, Rows(0), cache.fields(layer, heads=0) | {"new_keys": keys, "new_values": values})


def expert_linear(x: Rows, pairs: Rows, top_k: int, matrix: Matrix) -> list[Instruction]:
    """As `linear`, for a stack. `pairs` are what SORT has made of the routing."""
    instructions = []
    pieces = x.width // matrix.inputs
    rounded: dict[object, Rows] = {}
    out = None
    for index, section in enumerate(matrix.sections):
        way = (section.kind, section.plan, section.transform)
        if way not in rounded and (rounding := _rounding(x, section, matrix.inputs, tile_rows=1)):
            instructions.append(rounding)
            rounded[way] = rounding.out
        size = _rounded_bytes(section, matrix.inputs)
        fields = _weight_fields(section) | _input_fields(section)
        fields |= {"x": rounded.get(way, x), "y": pairs, "dim": section.outputs, "bias": section.bias}
        fields |= {"top_k": top_k, "pieces": pieces, "piece_bytes": size}
        if matrix.gate and index:
            fields["activation"] = records.ACTIVATIONS[matrix.gate]
        result = Rows(top_k * section.outputs, x.count_field)
        scratch = experts.scratch_floats(size)
        instructions.append(Instruction(records.EXPERT_LINEAR, result, fields, in_place=out, scratch_floats=scratch))
        out = result
    return instructions


def linear(x: Rows, matrix: Matrix, add_to: Rows | None = None, sites: Sites | None = None) -> list[Instruction]:
    """A product for each section, after its inputs are rounded. The last instruction's `out` is the result.

    A section writes whole panels, so it may run over into the next one's columns, which are written later.
    """
    side_by_side = () if matrix.gate else matrix.sections[:-1]
    spare = WIDTH if any(section.outputs % WIDTH for section in side_by_side) else 0
    if add_to and spare:
        product = linear(x, matrix, None, sites)
        return [*product, Instruction(records.ADD, replace(add_to), {"x": product[-1].out, "scale": 1}, add_to)]

    instructions = []
    shrunk = None
    if sites:
        shrunk = Rows(MAX_SITE_RANKS, x.count_field)
        instructions.append(Instruction(records.SHRINK, shrunk, _site_fields(x, sites, 0) | {"x": x, "width": x.width}))
    rounded: dict[object, Rows] = {}
    out = add_to
    column = 0
    for index, section in enumerate(matrix.sections):
        way = (section.kind, section.plan, section.transform)
        if way not in rounded and (rounding := _rounding(x, section, x.width)):
            instructions.append(rounding)
            rounded[way] = rounding.out
        fields = _weight_fields(section) | _input_fields(section)
        fields |= {"x": rounded.get(way, x), "width": section.outputs, "bias": section.bias, "add": add_to is not None}
        if matrix.gate and index:
            fields["activation"] = records.ACTIVATIONS[matrix.gate]
        if sites:
            fields |= _site_fields(x, sites, index) | {"shrunk": shrunk}
        result = Rows(matrix.outputs, x.count_field, spare)
        instructions.append(Instruction(records.LINEAR, result, fields, in_place=out, column=column))
        out = result
        if not matrix.gate:
            column += section.outputs
    return instructions


def _rounding(x: Rows, section: Section, inputs: int, **more: int) -> Instruction | None:
    """Each `inputs` columns are rounded apart."""
    if not section.plan and section.kind not in PAIRED_KINDS:
        return None
    size = _rounded_bytes(section, inputs)
    pieces = x.width // inputs
    fields: Fields = {**_input_fields(section), "x": x, "width": inputs, "pieces": pieces, "piece_bytes": size, **more}
    code = records.TO_BYTES if section.plan else records.TO_HALVES
    return Instruction(code, Rows(pieces * size // FLOAT_BYTES, x.count_field), fields)


def _rounded_bytes(section: Section, inputs: int) -> int:
    """Of a row of inputs, as the section's tile reads it."""
    if section.plan:
        steps = section.plan.counts.blocks * section.plan.counts.steps
        return section.depth * tile_for(section.plan.layout).dot.input_bytes + steps * records.FACTORS_BYTES
    return (section.depth + 1 if section.kind in PAIRED_KINDS else inputs) * FLOAT_BYTES


def _site_fields(x: Rows, sites: Sites, section: int) -> Fields:
    on_logit_rows = x.count_field == "logit_row_count"
    fields: Fields = {"site": sites.first + section, "on_logit_rows": on_logit_rows}
    return fields | {"adapter_kind": sites.kind, "adapter_tile": tile.address_for(sites.kind)}


def _weight_fields(section: Section) -> Fields:
    plan = section.plan
    address = tile_for(plan.layout).library.address("multiply") if plan else tile.address_for(section.kind)
    return {"weights": section.panels, "panel_bytes": section.panels.shape[1], "tile": address}


def _input_fields(section: Section) -> Fields:
    """What the rounding of inputs and the product must agree on."""
    fields: Fields = {"kind": section.kind, "depth": section.depth, "rotation": 1}
    if section.plan:
        dot = tile_for(section.plan.layout).dot
        fields |= vars(section.plan.counts) | {"binary_scales": section.plan.layout.binary_scales}
        fields |= {"tile_rows": dot.rows, "input_bytes": dot.input_bytes, "zero": section.plan.layout.zero - dot.shift}
    if section.transform:
        fields |= vars(section.transform)
    return fields
