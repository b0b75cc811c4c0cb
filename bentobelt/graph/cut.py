"""Cutting a program around the matrices that stay in RAM, where the model is larger than its GPU."""

import itertools
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Value
from bentobelt.graph.program import Program

ROW_BY_ROW = (
    *(nodes.Activate, nodes.Add, nodes.Clamp, nodes.Multiply),
    *(nodes.RmsNorm, nodes.Scale, nodes.Slice, nodes.WeightedSum),
)


def cut(program: Program, modules: Container[str]) -> Program:
    """The products with these modules become OnHost values. What only joins some of them goes along.

    So a layer's experts are one trip to the CPU, and only their sum comes back.
    """
    ends = _ends(program, modules)
    pieces: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        if value in ends:
            pieces[ends[value]].append(value)
    new: dict[Value, Value] = {}
    for value in program.values:
        if value in pieces:
            given, result = _apart(pieces[value])
            new[value] = nodes.OnHost(tuple(new[x] for x in given), value.width, result)
        elif value not in ends:
            new[value] = replace(value, inputs=tuple(new[x] for x in value.inputs))
    return Program.of(new[program.values[-1]])


def _ends(program: Program, modules: Container[str]) -> dict[Value, Value]:
    """For each value that the CPU computes, the last one of its piece. Only that one is read outside the piece."""
    products = {
        value
        for value in program.values
        if isinstance(value, nodes.Linear | nodes.ExpertLinear) and value.modules[0].name in modules
    }
    may_go: set[Value] = set(products)
    readers: defaultdict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        if isinstance(value, ROW_BY_ROW) and not may_go.isdisjoint(value.inputs):
            may_go.add(value)
        for x in value.inputs:
            readers[x].append(value)
    ends: dict[Value, Value] = {}
    for value in reversed(program.values):
        of_readers = {ends.get(reader) for reader in readers[value]}
        if value in may_go and len(of_readers) == 1 and (end := of_readers.pop()):
            ends[value] = end
        elif value in products or (isinstance(value, nodes.WeightedSum) and value.inputs[0] in may_go):
            ends[value] = value
    return ends


def _apart(piece: list[Value]) -> tuple[list[Value], Value]:
    """What it reads from outside, and its last value as one that follows from an Input of those."""
    given = list(dict.fromkeys(x for value in piece for x in value.inputs if x not in piece))
    whole = nodes.Input((), sum(x.width for x in given))
    new: dict[Value, Value] = {}
    for x, start in zip(given, itertools.accumulate((x.width for x in given), initial=0), strict=False):
        new[x] = nodes.Slice((whole,), x.width, start)
        if isinstance(x, nodes.Route):
            new[x] = nodes.GivenRoute((new[x],), x.width, x.experts, router=None)
    for value in piece:
        new[value] = replace(value, inputs=tuple(new[x] for x in value.inputs))
    return given, new[piece[-1]]
