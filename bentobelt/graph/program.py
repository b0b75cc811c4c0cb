"""A forward pass in the order in which it runs, and all that follows from it: weights, sizes, adapters, caches."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from adaptive_batching.tokens.roofline import Sparsity
from bentobelt.graph import nodes
from bentobelt.graph.nodes import KVCache, Module, Norm, Parameter, Rotary, Value

NEED_ALL_ROWS = (
    *(nodes.Embed, nodes.Positions, nodes.Rope, nodes.Attend, nodes.Recurrent),
    *(nodes.InsertImages, nodes.KeepHidden),
)


class WeightCounts(NamedTuple):
    layers: int
    tables: int  # the embedding and the head


class AdapterSite(NamedTuple):
    """Where a module's outputs are, among those of the product that it is part of."""

    linear: nodes.Linear
    column: int
    module: Module


@dataclass(frozen=True, eq=False)
class Program:
    values: tuple[Value, ...]  # each after its inputs. The last is the result

    @classmethod
    def of(cls, result: Value) -> "Program":
        """All that `result` needs, and nothing else."""
        done: dict[Value, None] = {}
        stack = [result]
        while stack:
            if missing := next((each for each in stack[-1].inputs if each not in done), None):
                stack.append(missing)
            else:
                done[stack.pop()] = None
        return cls(tuple(done))

    @classmethod
    def of_decoder(cls, logits: Value) -> "Program":
        """Whatever no cache depends on is computed only for the tokens that need logits."""
        whole = cls.of(logits)
        on_all_rows: set[Value] = set()
        for value in reversed(whole.values):
            if value in on_all_rows or isinstance(value, NEED_ALL_ROWS):
                on_all_rows.update([value, *value.inputs])
        logit_rows = cache(lambda value: nodes.LogitRows((value,), value.width))
        moved: dict[Value, Value] = {}
        for value in whole.values:
            if value not in on_all_rows:
                moved[value] = replace(value, inputs=tuple(moved.get(x) or logit_rows(x) for x in value.inputs))
        return cls.of(moved.get(logits) or logit_rows(logits))

    def rewritten(self, rule: Callable[[Value, Counter[Value]], Value]) -> "Program":
        """`rule` gets each value, with its inputs already rewritten, and how many values read each of those."""
        old_readers = Counter(x for value in self.values for x in value.inputs)
        readers: Counter[Value] = Counter()
        new: dict[Value, Value] = {}
        for value in self.values:
            new[value] = rule(replace(value, inputs=tuple(new[x] for x in value.inputs)), readers)
            readers[new[value]] = old_readers[value]
        return Program.of(new[self.values[-1]])

    @cached_property
    def encoder(self) -> "Program | None":
        """Of an encoder-decoder: all that its cross attention's keys and values need."""
        needed: set[Value] = set()
        for value in reversed(self.values):
            if value in needed or isinstance(value, nodes.Store):
                needed.update([value, *value.inputs])
        return Program(tuple(value for value in self.values if value in needed)) if needed else None

    @cached_property
    def decoder(self) -> "Program":
        """All but its encoder."""
        encoded = set(self.encoder.values if self.encoder else ())
        return Program(tuple(value for value in self.values if value not in encoded))

    @cached_property
    def layers(self) -> dict[nodes.Attend | nodes.Store, int]:
        """Where each has its cache among `caches`."""
        layers: dict[nodes.Attend | nodes.Store, int] = {}
        named: dict[object, int] = {}
        for value in self.values:
            if isinstance(value, nodes.Attend | nodes.Store):
                layers[value] = named.setdefault(value.cache_name or value, len(named))
        return layers

    @property
    def caches(self) -> list[KVCache]:
        return list({index: value.cache for value, index in self.layers.items()}.values())

    @cached_property
    def states(self) -> dict[nodes.Recurrent, int]:
        """Where each has its state among a sequence's `state_size` floats."""
        recurrent = [value for value in self.values if isinstance(value, nodes.Recurrent)]
        return dict(zip(recurrent, itertools.accumulate(map(_state_room, recurrent), initial=0), strict=False))

    @property
    def state_size(self) -> int:
        return sum(map(_state_room, self.states))

    @property
    def hidden_width(self) -> int:
        """Of the hidden states that it keeps, or 0."""
        return next((value.width for value in self.values if isinstance(value, nodes.KeepHidden)), 0)

    @property
    def is_draft_head(self) -> bool:
        """Then each of its spans is one token."""
        return any(isinstance(value, nodes.PreviousHidden) and not value.inputs for value in self.values)

    @property
    def sites(self) -> dict[str, AdapterSite]:
        """By the names of the linear layers."""
        sites = {}
        for value in self.values:
            if isinstance(value, nodes.Linear):
                column = 0
                for module in value.modules:
                    sites[module.name] = AdapterSite(value, column, module)
                    column += module.outputs
        return sites

    @property
    def sites_on_host(self) -> set[str]:
        pieces = (Program.of(value.result) for value in self.values if isinstance(value, nodes.OnHost))
        return {name for piece in pieces for name in piece.sites}

    @property
    def modules(self) -> list[Module]:
        """All its matrices, but for those that are tied to another."""
        tables = {value.table for value in self.values if isinstance(value, nodes.Embed)}
        stacks = [each for value in self.values if isinstance(value, nodes.ExpertLinear) for each in value.modules]
        return [*sorted(tables), *(site.module for site in self.sites.values() if not site.module.tied_to), *stacks]

    @property
    def parameters(self) -> list[Parameter]:
        return [each for value in self.values for each in value.parameters]

    @property
    def norms(self) -> list[Norm]:
        alone = [value.norm for value in self.values if isinstance(value, nodes.RmsNorm | nodes.LayerNorm)]
        return alone + [norm for value in self.values if isinstance(value, nodes.Attend) for norm in value.norms]

    @property
    def rotaries(self) -> set[Rotary]:
        return {value.rotary for value in self.values if isinstance(value, nodes.Rope | nodes.Attend) and value.rotary}

    @property
    def weight_counts(self) -> WeightCounts:
        counts: Counter[bool] = Counter()
        for module in self.modules:
            counts[module.is_table] += module.size
        return WeightCounts(layers=counts[False], tables=counts[True])

    @property
    def sparsity(self) -> Sparsity | None:
        routed = 0
        used = 0
        for value in self.values:
            if isinstance(value, nodes.ExpertLinear):
                routed += sum(module.size for module in value.modules)
                used += sum(module.inputs * value.width for module in value.modules)
        dense = sum(site.module.size for site in self.sites.values())
        return Sparsity(dense, routed, used / routed) if routed else None

    @cached_property
    def on_logit_rows(self) -> set[Value]:
        found: set[Value] = set()
        for value in self.values:
            if isinstance(value, nodes.LogitRows) or not found.isdisjoint(value.inputs):
                found.add(value)
        return found

    @cached_property
    def last_readers(self) -> dict[Value, Value]:
        """Reading a slice counts as reading all that it is a slice of."""
        return {each: value for value in self.values for x in value.inputs for each in _sharing_memory(x)}

    def may_overwrite(self, value: Value, x: Value) -> bool:
        """Whether `value` may be computed in the memory of its input `x`."""
        reads = [each for own in value.inputs for each in _sharing_memory(own)]
        return not isinstance(x, nodes.Slice) and self.last_readers[x] is value and reads.count(x) == 1


def _state_room(value: nodes.Recurrent) -> int:
    return value.state_size + -value.state_size % nodes.STATE_ALIGNMENT


def _sharing_memory(value: Value) -> list[Value]:
    return [value, *_sharing_memory(value.inputs[0])] if isinstance(value, nodes.Slice) else [value]
