"""From a program to the CPU's instructions."""

from collections.abc import Mapping

import torch

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Value
from bentobelt.kernels.cpu import experts, instructions, records, recurrent, tile
from bentobelt.kernels.cpu.buffers import Fields, Instruction, Rows
from bentobelt.kernels.cpu.isa import FLOAT_BYTES
from bentobelt.kernels.cpu.kv import CpuCache
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.rotary import RotaryTables
from bentobelt.kernels.cpu.weights import Matrix
from bentobelt.kernels.interface import LoadedProgram

MAX_TEXT = 2**17  # tokens, for an encoder


class Lowering:
    """An encoder may have no `cache`. Any Input is copied from `given`, and any KeepHidden to `kept`."""

    def __init__(
        self,
        loaded: LoadedProgram,
        cache: CpuCache | None,
        sites: Mapping[Matrix, instructions.Sites],
        hidden_states: torch.Tensor | None = None,
    ) -> None:
        self.instructions: list[Instruction] = []
        self.given = Rows(0)
        self.kept = Rows(loaded.program.hidden_width)
        self._hidden_states = hidden_states
        self._loaded = loaded
        self._cache = cache
        self._sites = sites
        self.rotary = RotaryTables(loaded.program.rotaries, _rotary_rows(cache))
        self._slot_bytes = loaded.program.state_size * FLOAT_BYTES
        self._states = pages(max(1, self._slot_bytes * cache.capacity.state_slots if cache else 0), huge=True)
        self._pairs: dict[Value, Rows] = {}  # by routing, in the order of their experts
        self._rows: dict[Value, Rows] = {}
        for value in loaded.program.values:
            self._rows[value] = self._lower(value, [self._rows[x] for x in value.operands])
        self.result = self._rows[loaded.program.values[-1]]
        if self.result.within:
            self.result = self._emit(records.COPY, self.result)

    def _lower(self, value: Value, inputs: list[Rows]) -> Rows:
        loaded = self._loaded
        match value:
            case nodes.Embed(scale=scale):
                return self._extend(instructions.embed(loaded.matrices[value], scale))
            case nodes.Input():
                self.given = Rows(value.width)
                return self._emit(records.COPY, self.given)
            case nodes.Positions(table=table, offset=offset):
                rows = loaded.parameters[table][offset:]
                fields: Fields = {"x": rows, "x_stride": value.width * FLOAT_BYTES, "position_count": len(rows)}
                return self._extend(Instruction(records.COPY, Rows(value.width), fields))
            case nodes.PreviousHidden():
                assert self._hidden_states is not None
                fields = {"x": self._hidden_states, "x_stride": self._hidden_states.stride(1) * FLOAT_BYTES}
                fields["gathers"] = records.BY_PREVIOUS_ROWS
                return self._extend(Instruction(records.COPY, Rows(value.width), fields))
        x, *others = inputs
        match value:
            case nodes.Linear():
                matrix = loaded.matrices[value]
                add_to = self._writable(value, value.inputs[1]) if others else None
                return self._extend(*instructions.linear(x, matrix, add_to, self._sites.get(matrix)))
            case nodes.ExpertLinear(inputs=(_, nodes.Route() as routing)):
                pairs = self._pairs[routing]
                return self._extend(*instructions.expert_linear(x, pairs, routing.top_k, loaded.matrices[value]))
            case nodes.Route():
                return self._route(value, x)
            case nodes.WeightedSum():
                return self._new(records.WEIGHTED_SUM, value, x, y=others[0], top_k=x.width // value.width)
            case nodes.CausalConv():
                return self._conv(value, x)
            case nodes.Scan():
                return self._scan(value, inputs)
            case nodes.Join(heads=heads):
                dims = {"dim": x.width // heads, "value_dim": others[0].width // heads}
                return self._new(records.JOIN, value, x, y=others[0], heads=heads, **dims)
            case nodes.Slice(start=start):
                return Rows(value.width, x.count_field, within=x.whole, column=x.column + start)
            case nodes.RmsNorm(norm=norm):
                return self._emit(records.NORM, x, weights=loaded.norms[norm].weight, dim=norm.size, eps=norm.eps)
            case nodes.LayerNorm(norm=norm):
                weight, bias = loaded.norms[norm]
                bias = torch.zeros_like(weight) if bias is None else bias
                return self._emit(records.LAYER_NORM, x, weights=weight, bias=bias, eps=norm.eps)
            case nodes.Attend():
                return self._attend(value, inputs)
            case nodes.Store():
                assert self._cache
                return self._extend(instructions.store(self._cache, loaded.layers[value], *inputs))
            case nodes.AttendWithin(head_dim=dim):
                fields = {"heads": x.width // dim, "kv_heads": others[0].width // dim, "dim": dim, "scale": value.scale}
                fields |= {"window": value.window, "is_causal": value.is_causal, **self._position_bias(value.bias)}
                fields |= {"kind": tile.FLOAT32, "tile": tile.address_for(tile.FLOAT32)}
                return self._emit(records.ATTEND_WITHIN, x, new_keys=others[0], new_values=others[1], **fields)
            case nodes.Rope(head_dim=dim, rotary=rotary):
                return self._emit(records.ROPE, x, dim=dim, rotary=self.rotary.tables[rotary], rotary_dim=rotary.dim)
            case nodes.RopeBy(head_dim=dim):
                return self._emit(records.ROPE, x, y=others[0], dim=dim, rotary_dim=dim, value_dim=others[0].width)
            case nodes.InsertImages(column=column, adds=adds):
                return self._in_place(records.INSERT, value, column=column, add=adds)
            case nodes.ClampBy(low=lowest, high=highest):
                bounds = {"low": float(loaded.parameters[lowest]), "high": float(loaded.parameters[highest])}
                return self._in_place(records.CLAMP, value, **bounds)
            case nodes.Add(scale=scale):
                return self._in_place(records.ADD, value, x=others[0], scale=scale)
            case nodes.Multiply():
                return self._in_place(records.MULTIPLY, value, x=others[0], dim=others[0].width)
            case nodes.Scale(by=by):
                factors = loaded.parameters[by].expand(value.width).contiguous()
                return self._in_place(records.MULTIPLY, value, x=factors)
            case nodes.Shift(by=by):
                return self._in_place(records.ADD, value, x=loaded.parameters[by], scale=1)
            case nodes.Clamp(low=low, high=high, shift=shift):
                return self._in_place(records.CLAMP, value, low=low, high=high, shift=shift)
            case nodes.Activate(function=function):
                return self._in_place(records.ACTIVATE, value, activation=records.ACTIVATIONS[function])
            case nodes.Softcap(cap=cap):
                return self._in_place(records.SOFTCAP, value, softcap=cap)
            case nodes.LogitRows():
                fields = {"x": x, "gathers": records.BY_SELECTED_ROWS}
                return self._extend(Instruction(records.COPY, Rows(x.width, "logit_row_count"), fields))
            case nodes.KeepHidden():
                return self._extend(Instruction(records.COPY, self.kept, {"x": x}))
        raise NotImplementedError(f"the CPU backend has no {type(value).__name__}")

    def _attend(self, value: nodes.Attend, inputs: list[Rows]) -> Rows:
        assert self._cache
        fields: Fields = {"scale": value.scale, "softcap": value.softcap, "sinks": self._parameter(value.sinks)}
        fields["sees_whole_images"] = value.sees_whole_images
        if value.rotary:
            fields |= {"rotary": self.rotary.tables[value.rotary], "rotary_dim": value.rotary.dim}
        for name, norm in zip(("query_norm_weight", "key_norm_weight"), value.norms, strict=False):
            fields |= {name: self._loaded.norms[norm].weight, "eps": norm.eps}
        layer = self._loaded.layers[value]
        if value.is_cross:
            return self._extend(*instructions.attend_across(self._cache, layer, inputs[0], fields))
        store, attend = instructions.attend(self._cache, layer, inputs, fields | self._position_bias(value.bias))
        return self._extend(store) if value.only_stores else self._extend(store, attend)

    def _position_bias(self, parameter: nodes.Parameter | None) -> Fields:
        bias = self._parameter(parameter)
        return {} if bias is None else {"position_bias": bias, "reach": bias.shape[1] // 2}

    def _route(self, value: nodes.Route, logits: Rows) -> Rows:
        sizes: Fields = {"experts": value.experts, "top_k": value.top_k}
        fields = sizes | {"x": logits}
        if router := value.router:
            fields |= {name: getattr(router, name) for name in ("normalizes", "eps", "scale", "groups", "top_groups")}
            fields |= {"bias": self._parameter(router.choice_bias), "weights": self._parameter(router.expert_scales)}
            fields["activation"] = records.ACTIVATIONS[router.scoring]
        routing = logits
        if not isinstance(value, nodes.GivenRoute):
            routing = self._extend(Instruction(records.ROUTE, Rows(value.width, logits.count_field), fields))
        pairs = self._pairs[value] = Rows(experts.sorted_width(value.top_k), logits.count_field)
        self._extend(Instruction(records.SORT, pairs, sizes | {"x": routing}))
        return routing

    def _conv(self, value: nodes.CausalConv, x: Rows) -> Rows:
        fields = self._state_fields(value) | {"taps": value.taps, "bias": self._parameter(value.bias)}
        fields["weights"] = self._loaded.parameters[value.weight][:, 0].T.contiguous()
        fields["activation"] = records.ACTIVATIONS[value.activation] if value.activation else None
        return self._emit(records.CONV, x, **fields)

    def _scan(self, value: nodes.Scan, inputs: list[Rows]) -> Rows:
        assert self._cache
        fields = self._state_fields(value) | dict(
            zip(("x", "new_keys", "new_values", "y", "beta"), inputs, strict=False)
        )
        fields |= {
            "heads": value.heads,
            "kv_heads": value.key_heads,
            "dim": value.key_dim,
            "value_dim": value.value_dim,
        }
        for name, parameter in (("a_log", value.a_log), ("bias", value.dt_bias), ("skip", value.skip)):
            fields[name] = self._parameter(parameter)
        scratch = recurrent.scan_scratch_floats(value.key_dim, self._cache.capacity.step_tokens)
        return self._extend(Instruction(records.SCAN, Rows(value.width), fields, scratch_floats=scratch))

    def _state_fields(self, value: nodes.Recurrent) -> Fields:
        offset = self._loaded.program.states[value] * FLOAT_BYTES
        return {"states": self._states[offset:], "slot_bytes": self._slot_bytes}

    def _parameter(self, parameter: nodes.Parameter | None) -> torch.Tensor | None:
        return self._loaded.parameters[parameter] if parameter else None

    def _writable(self, value: Value, x: Value) -> Rows:
        """The rows of `x`, or a copy if they are still needed."""
        rows = self._rows[x]
        return rows if self._loaded.program.may_overwrite(value, x) else self._emit(records.COPY, rows)

    def _in_place(self, code: int, value: Value, /, **fields: Rows | torch.Tensor | float) -> Rows:
        target = self._writable(value, value.inputs[0])
        return self._extend(Instruction(code, Rows(target.width, target.count_field), fields, in_place=target))

    def _emit(self, code: int, x: Rows, /, **fields: Rows | torch.Tensor | float | None) -> Rows:
        return self._extend(Instruction(code, Rows(x.width, x.count_field), {"x": x, **fields}))

    def _new(self, code: int, value: Value, x: Rows, /, **fields: Rows | float) -> Rows:
        return self._extend(Instruction(code, Rows(value.width, x.count_field), {"x": x, **fields}))

    def _extend(self, *more: Instruction) -> Rows:
        self.instructions += more
        return more[-1].out


def _rotary_rows(cache: CpuCache | None) -> int:
    """With the spare ones of `StepImages`."""
    return cache.capacity.context + cache.capacity.step_tokens if cache else MAX_TEXT
