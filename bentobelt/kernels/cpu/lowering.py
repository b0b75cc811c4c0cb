"""From a program to the CPU's instructions."""

from collections.abc import Mapping

import torch

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Value
from bentobelt.kernels.cpu import instructions, records
from bentobelt.kernels.cpu.buffers import Fields, Instruction, Rows
from bentobelt.kernels.cpu.kv import CpuCache
from bentobelt.kernels.cpu.weights import Matrix
from bentobelt.kernels.interface import LoadedProgram


class Lowering:
    """An encoder's has no `cache`. Its Input is gathered from `states`."""

    def __init__(
        self, loaded: LoadedProgram, cache: CpuCache | None, sites: Mapping[Matrix, instructions.Sites]
    ) -> None:
        self.instructions: list[Instruction] = []
        self.states = Rows(0)
        self._loaded = loaded
        self._cache = cache
        self._sites = sites
        self._rotary_tables = {each: each.table(cache.context) for each in loaded.program.rotaries if cache}
        self._rows: dict[Value, Rows] = {}
        for value in loaded.program.values:
            self._rows[value] = self._lower(value, [self._rows[x] for x in value.inputs])
        self.result = self._rows[loaded.program.values[-1]]
        if self.result.within:
            self.result = self._emit(records.COPY, self.result)

    def _lower(self, value: Value, inputs: list[Rows]) -> Rows:
        loaded = self._loaded
        match value:
            case nodes.Embed(scale=scale):
                return self._extend(instructions.embed(loaded.matrices[value], scale))
            case nodes.Input():
                self.states = Rows(value.width)
                return self._emit(records.COPY, self.states, gathers=1)
        x, *others = inputs
        match value:
            case nodes.Linear():
                matrix = loaded.matrices[value]
                add_to = self._writable(value, value.inputs[1]) if others else None
                return self._extend(*instructions.linear(x, matrix, add_to, self._sites.get(matrix)))
            case nodes.Slice(start=start):
                return Rows(value.width, x.count_field, within=x.whole, column=x.column + start)
            case nodes.RmsNorm(norm=norm):
                return self._emit(records.NORM, x, weights=loaded.norms[norm].weight, dim=norm.size, eps=norm.eps)
            case nodes.LayerNorm(norm=norm):
                weight, bias = loaded.norms[norm]
                bias = torch.zeros_like(weight) if bias is None else bias
                return self._emit(records.LAYER_NORM, x, weights=weight, bias=bias, eps=norm.eps)
            case nodes.Attend():
                return self._attend(value, *inputs)
            case nodes.AttendWithin(heads=heads, scale=scale):
                fields: Fields = {"heads": heads, "kv_heads": heads, "dim": value.width // heads, "scale": scale}
                return self._emit(records.ATTEND_WITHIN, x, new_keys=others[0], new_values=others[1], **fields)
            case nodes.Rope(head_dim=dim, rotary=rotary):
                return self._emit(records.ROPE, x, dim=dim, rotary=self._rotary_tables[rotary], rotary_dim=rotary.dim)
            case nodes.Add(scale=scale):
                return self._in_place(records.ADD, value, x=others[0], scale=scale)
            case nodes.Multiply():
                return self._in_place(records.MULTIPLY, value, x=others[0])
            case nodes.Activate(function=function):
                return self._in_place(records.ACTIVATE, value, activation=records.ACTIVATIONS[function])
            case nodes.Softcap(cap=cap):
                return self._in_place(records.SOFTCAP, value, softcap=cap)
            case nodes.LogitRows():
                return self._extend(Instruction(records.COPY, Rows(x.width, "logit_row_count"), {"x": x, "gathers": 1}))
        raise NotImplementedError(f"the CPU backend has no {type(value).__name__}")

    def _attend(self, value: nodes.Attend, queries: Rows, keys: Rows, values: Rows) -> Rows:
        assert self._cache
        fields: Fields = {"scale": value.scale, "softcap": value.softcap}
        if value.rotary:
            fields |= {"rotary": self._rotary_tables[value.rotary], "rotary_dim": value.rotary.dim}
        for name, norm in zip(("query_norm_weight", "key_norm_weight"), value.norms, strict=False):
            fields |= {name: self._loaded.norms[norm].weight, "eps": norm.eps}
        layer = self._loaded.program.layers[value]
        return self._extend(*instructions.attend(self._cache, layer, queries, keys, values, fields))

    def _writable(self, value: Value, x: Value) -> Rows:
        """The rows of `x`, or a copy if they are still needed."""
        rows = self._rows[x]
        return rows if self._loaded.program.may_overwrite(value, x) else self._emit(records.COPY, rows)

    def _in_place(self, code: int, value: Value, /, **fields: Rows | float) -> Rows:
        target = self._writable(value, value.inputs[0])
        return self._extend(Instruction(code, Rows(target.width, target.count_field), fields, in_place=target))

    def _emit(self, code: int, x: Rows, /, **fields: Rows | torch.Tensor | float | None) -> Rows:
        return self._extend(Instruction(code, Rows(x.width, x.count_field), {"x": x, **fields}))

    def _extend(self, *more: Instruction) -> Rows:
        self.instructions += more
        return more[-1].out
