"""Joining neighbouring operations into the forms for which the CPU and Triton backends have one kernel."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import TypeGuard

from bentobelt.graph.nodes import (
    Activate,
    Activation,
    Add,
    Attend,
    ExpertLinear,
    Linear,
    Module,
    Multiply,
    RmsNorm,
    Rope,
    Slice,
    Store,
    Value,
)
from bentobelt.graph.program import Program

GATES: tuple[Activation, ...] = ("silu", "gelu_tanh")


def fuse(program: Program) -> Program:
    return _join_products(program.rewritten(_gate)).rewritten(_residual).rewritten(_attention)


def _gate(value: Value, readers: Counter[Value]) -> Value:
    """activation(x @ gate) * (x @ up) is one product, whether those are two modules or the halves of one."""
    match value:
        case Multiply(inputs=(Activate(inputs=(gate,)) as activated, up)) if activated.function in GATES:
            if any(readers[each] > 1 for each in (activated, gate, up)):
                return value
            if isinstance(gate, ExpertLinear) and isinstance(up, ExpertLinear) and gate.inputs == up.inputs:
                return ExpertLinear(gate.inputs, value.width, gate.modules + up.modules, activated.function)
            if _is_plain(gate) and _is_plain(up) and gate.inputs == up.inputs:
                return Linear(gate.inputs, value.width, gate.modules + up.modules, activated.function)
            if isinstance(gate, Slice) and isinstance(up, Slice) and gate.inputs == up.inputs:
                (both,) = gate.inputs
                if _is_plain(both) and readers[both] == 2 and (gate.start, up.start, both.width) == _halves(value):
                    return Linear(both.inputs, value.width, both.modules, activated.function)
    return value


def _halves(value: Value) -> tuple[int, int, int]:
    return 0, value.width, 2 * value.width


def _join_products(program: Program) -> Program:
    """Those of one input, as queries, keys and values are, become slices of one product. It rounds that input once."""
    # Every decoder layer has products of an encoder's result. All at once, they would take too much memory.
    stores = {x: value for value in program.values if isinstance(value, Store) for x in value.inputs}
    by_input: defaultdict[tuple[Value, bool, Value | None], list[Module]] = defaultdict(list)
    for product in filter(_is_plain, program.values):
        by_input[product.inputs[0], product.modules[0].is_exact, stores.get(product)] += product.modules
    siblings = {module: tuple(modules) for modules in by_input.values() if len(modules) > 1 for module in modules}
    joined: dict[tuple[Module, ...], Linear] = {}

    def as_slice(value: Value, _: Counter[Value]) -> Value:
        if not _is_plain(value) or value.modules[0] not in siblings:
            return value
        modules = siblings[value.modules[0]]
        widths = [module.outputs for module in modules]
        whole = joined.setdefault(modules, Linear(value.inputs, sum(widths), modules))
        return Slice((whole,), value.width, start=sum(widths[: modules.index(value.modules[0])]))

    return program.rewritten(as_slice)


def _residual(value: Value, readers: Counter[Value]) -> Value:
    """A product adds itself to the residual."""
    match value:
        case Add(inputs=(residual, product), scale=1) if _is_plain(product) and readers[product] == 1:
            return replace(product, inputs=(*product.inputs, residual))
    return value


def _attention(value: Value, _: Counter[Value]) -> Value:
    """Queries and keys are normed and rotated on their way into the cache."""
    if not isinstance(value, Attend):
        return value
    dim = value.cache.key_dim
    match value.inputs:
        case Rope() as q, Rope() as k, v if q.rotary == k.rotary and q.head_dim == k.head_dim == dim:
            value = replace(value, inputs=(*q.inputs, *k.inputs, v), rotary=q.rotary)
    match value.inputs:
        case RmsNorm(inputs=(queries,), norm=of_q), RmsNorm(inputs=(keys,), norm=of_k), values:
            if of_q.size == of_k.size == dim and of_q.eps == of_k.eps:
                value = replace(value, inputs=(queries, keys, values), norms=(of_q, of_k))
    return value


def _is_plain(value: Value) -> TypeGuard[Linear]:
    """Whether it is a product that nothing has been fused into. A head is never fused."""
    return isinstance(value, Linear) and len(value.inputs) == 1 and not value.gate and not value.modules[0].is_table
