"""The tuned path: a family's program, with its weights, on a backend."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import torch

from bentobelt.checkpoints.naming import FamilyWeights, family_name
from bentobelt.checkpoints.source import Source
from bentobelt.checkpoints.stacks import stack_bias, stack_reader
from bentobelt.checkpoints.weights import Weights
from bentobelt.errors import Unsupported
from bentobelt.graph import fusion, nodes
from bentobelt.graph.cut import cut
from bentobelt.graph.nodes import Activation, Module, Norm, Parameter, Value
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter, Backend, Capacity, LoadedProgram, Matrix, NormWeights
from bentobelt.kernels.stored import MakeMatrix, StoredMatrix, as_stored, gate_and_up
from bentobelt.lowrank import Update, check_update
from bentobelt.quantized import Weight

SPLIT_IN_FILES = {"input_linear": ("gate_proj", "up_proj")}  # a module's halves, which may be of different types


class TunedDecoder:
    shares_blocks = True

    def __init__(self, loaded: LoadedProgram, backend: Backend, capacity: Capacity) -> None:
        self.block_size = backend.block_size
        self.windows = backend.allocate(loaded.program.caches, capacity).windows
        self._loaded = loaded
        self._backend = backend
        self._forward = backend.compile(loaded._replace(program=loaded.program.decoder))

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return self._forward(spans)

    def forget(self, sequence: int) -> None:
        """All state is in the blocks and slots."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        sites = self._loaded.program.sites
        by_matrix: dict[Matrix, list[Update]] = {}
        for name, update in updates.items():
            site = sites.get(family_name(name))
            if not site and name.endswith(".kv_b_proj"):
                raise Unsupported(f"it adapts {name}, which latent attention takes apart: merge it into the model")
            if not site and family_name(name) in self._loaded.program.sites_on_host:
                raise Unsupported(f"it adapts {name}, which is in RAM and not on the GPU: merge it into the model")
            check_update(name, update, site and (site.module.outputs, site.module.inputs))
            assert site
            if site.module.order:
                update = update._replace(b=update.b[list(site.module.order)])
            by_matrix.setdefault(self._loaded.matrices[site.linear], []).append(update._replace(column=site.column))
        for own in by_matrix.values():
            own.sort(key=lambda update: update.column)
        return self._backend.adapter(by_matrix)


class Host(NamedTuple):
    """The CPU beside a GPU, with the names of the modules that it keeps."""

    modules: Container[str]
    backend: Backend
    make: MakeMatrix | None = None


def load_program(
    program: Program, weights: Weights, backend: Backend, make: MakeMatrix | None = None, host: Host | None = None
) -> LoadedProgram:
    """Raises Unsupported if a weight is missing or of another shape. Without `make`, matrices stay as stored."""
    program = fusion.fuse(program) if backend.fuses else program  # first, since that joins some weights
    named = FamilyWeights(weights)
    return _load(cut(program, host.modules) if host else program, named, backend, make, host)


def _load(
    program: Program, weights: Weights, backend: Backend, make: MakeMatrix | None, host: Host | None = None
) -> LoadedProgram:
    source = Source(weights, {name: name for name in weights.keys()})  # noqa: SIM118
    make = make or as_stored(backend)
    made: dict[tuple[Module, ...], Matrix] = {}
    matrices: dict[Value, Matrix] = {}
    for value in program.values:
        if isinstance(value, nodes.Embed | nodes.Linear | nodes.ExpertLinear):
            modules, gate = ((value.table,), None) if isinstance(value, nodes.Embed) else (value.modules, value.gate)
            modules = tuple(_untied(module, weights) for module in modules)
            if modules not in made:
                made[modules] = make(_stored(modules, gate, source))
            matrices[value] = made[modules]
        elif isinstance(value, nodes.OnHost):
            assert host
            piece = _load(Program.of(value.result), weights, host.backend, host.make)
            matrices[value] = host.backend.compile_encoder(piece)
    norms = {norm: _norm(norm, source, backend.device) for norm in program.norms}
    parameters = {each: _parameter(each, source).to(backend.device) for each in set(program.parameters)}
    return LoadedProgram(program, matrices, norms, parameters, program.layers)


def _parameter(parameter: Parameter, source: Source) -> torch.Tensor:
    name, shape, default, prepare = parameter
    stored = default(shape) if default and name not in source else source.floats(name, shape)
    held = stored.to(torch.float32, copy=True)
    return (prepare(held) if prepare else held).contiguous()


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
    readers = [reader for each in modules for reader in _readers(each, source)]

    def read() -> list[Weight]:
        parts = [reader() for reader in readers]
        return gate_and_up(parts) if gate else parts

    first = modules[0]
    return StoredMatrix(first.name, read, _bias(modules, source), gate, first.is_table, first.is_exact, first.experts)


def _readers(module: Module, source: Source) -> list[Callable[[], Weight]]:
    if module.experts:
        return [stack_reader(module, source)]
    if module.taps:
        stored = (module.outputs, module.inputs // module.taps, module.taps)
        return [lambda: source.floats(f"{module.name}.weight", stored).mT.flatten(1)]
    if module.stored_shape:
        return [lambda: source.floats(f"{module.name}.weight", (module.outputs, *module.stored_shape)).flatten(1)]
    owner, _, last = module.name.rpartition(".")
    if last in SPLIT_IN_FILES and f"{module.name}.weight" not in source:
        shape = (module.outputs // 2, module.inputs)
        return [source.matrix_reader(f"{owner}.{half}.weight", shape) for half in SPLIT_IN_FILES[last]]
    read = source.matrix_reader(f"{module.name}.weight", (module.outputs, module.inputs), module.is_transposed)
    return [lambda: read()[torch.tensor(module.order)]] if module.order else [read]


def _bias(modules: Sequence[Module], source: Source) -> torch.Tensor | None:
    if modules[0].experts:
        found = [bias.float() for each in modules if (bias := stack_bias(each, source)) is not None]
        return torch.cat(found) if found else None
    if not any(f"{each.name}.bias" in source for each in modules):
        return None
    biases = []
    for each in modules:  # a checkpoint that lacks only some is damaged
        bias = (
            torch.zeros(each.outputs) if each.lacks_bias else source.floats(f"{each.name}.bias", [each.outputs]).float()
        )
        biases.append(bias[list(each.order)] if each.order else bias)
    return torch.cat(biases)


def _norm(norm: Norm, source: Source, device: torch.device) -> NormWeights:
    stored = source.floats(f"{norm.name}.weight", [norm.size]).float() if norm.name else torch.ones(norm.size)
    weight = (stored + norm.offset) * norm.scale
    if not norm.name or f"{norm.name}.bias" not in source:
        return NormWeights(weight.to(device), None)
    return NormWeights(weight.to(device), source.floats(f"{norm.name}.bias", [norm.size]).float().to(device, copy=True))
