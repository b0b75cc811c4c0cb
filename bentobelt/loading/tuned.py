"""The tuned path: a family's program, with its weights, on a backend."""

from collections.abc import Mapping, Sequence

import torch

from bentobelt.checkpoints.multimodal import TextWeights, text_name
from bentobelt.checkpoints.source import Source
from bentobelt.checkpoints.weights import Weights
from bentobelt.graph import fusion, nodes
from bentobelt.graph.nodes import Activation, Module, Norm, Value
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter, Backend, Capacity, LoadedProgram, Matrix, NormWeights
from bentobelt.kernels.stored import MakeMatrix, StoredMatrix, as_stored, gate_and_up
from bentobelt.lowrank import Update, check_update
from bentobelt.quantized import Weight


class TunedDecoder:
    shares_blocks = True

    def __init__(self, loaded: LoadedProgram, backend: Backend, capacity: Capacity) -> None:
        self.block_size = backend.block_size
        self.windows = backend.allocate(loaded.program.caches, capacity).windows
        self._loaded = loaded
        self._backend = backend
        self._forward = backend.compile(loaded)

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return self._forward(spans)

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        sites = self._loaded.program.sites
        by_matrix: dict[Matrix, list[Update]] = {}
        for name, update in updates.items():
            site = sites.get(text_name(name))
            check_update(name, update, site and (site.module.outputs, site.module.inputs))
            assert site
            by_matrix.setdefault(self._loaded.matrices[site.linear], []).append(update._replace(column=site.column))
        for own in by_matrix.values():
            own.sort(key=lambda update: update.column)
        return self._backend.adapter(by_matrix)


def load_program(program: Program, weights: Weights, backend: Backend, make: MakeMatrix | None = None) -> LoadedProgram:
    """Raises Unsupported if a weight is missing or of another shape. Without `make`, matrices stay as stored."""
    program = fusion.fuse(program) if backend.fuses else program  # first, since that joins some weights
    weights = TextWeights(weights)
    source = Source(weights, {name: name for name in weights.keys()})  # noqa: SIM118
    make = make or as_stored(backend)
    made: dict[tuple[Module, ...], Matrix] = {}
    matrices: dict[Value, Matrix] = {}
    for value in program.values:
        if isinstance(value, nodes.Embed | nodes.Linear):
            modules, gate = (value.modules, value.gate) if isinstance(value, nodes.Linear) else ((value.table,), None)
            modules = tuple(_untied(module, weights) for module in modules)
            if modules not in made:
                made[modules] = make(_stored(modules, gate, source))
            matrices[value] = made[modules]
    return LoadedProgram(program, matrices, {norm: _norm(norm, source, backend.device) for norm in program.norms})


def _untied(module: Module, weights: Weights) -> Module:
    """A stored head that differs from the embedding is used even if the model is said to tie them."""
    if module.tied_to is None:
        return module
    own = weights.get(f"{module.name}.weight")
    if isinstance(own, torch.Tensor):
        table = weights.get(f"{module.tied_to.name}.weight")
        return module.tied_to if isinstance(table, torch.Tensor) and own.equal(table) else module
    return module.tied_to if own is None else module


def _stored(modules: Sequence[Module], gate: Activation | None, source: Source) -> StoredMatrix:
    """One matrix from modules that take the same input. It has the name of the first."""
    readers = [source.matrix_reader(f"{each.name}.weight", (each.outputs, each.inputs)) for each in modules]

    def read() -> list[Weight]:
        parts = [reader() for reader in readers]
        return gate_and_up(parts) if gate else parts

    bias = None
    if any(f"{each.name}.bias" in source for each in modules):  # then a checkpoint that lacks one is damaged
        bias = torch.cat([source.floats(f"{each.name}.bias", [each.outputs]).float() for each in modules])
    return StoredMatrix(modules[0].name, read, bias, gate, modules[0].is_table)


def _norm(norm: Norm, source: Source, device: torch.device) -> NormWeights:
    weight = (source.floats(f"{norm.name}.weight", [norm.size]).float() + norm.offset) * norm.scale
    if f"{norm.name}.bias" not in source:
        return NormWeights(weight.to(device), None)
    return NormWeights(weight.to(device), source.floats(f"{norm.name}.bias", [norm.size]).float().to(device, copy=True))
