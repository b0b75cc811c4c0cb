"""An encoder on a PyTorch device. Its pass can stop after any operation."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Value
from bentobelt.kernels.adapters import Segments
from bentobelt.kernels.batch import RUN_FIELDS, Run, Texts
from bentobelt.kernels.interface import EncoderPass, LoadedProgram
from bentobelt.kernels.transfers import to_device

if TYPE_CHECKING:
    from bentobelt.kernels.reference.backend import ReferenceBackend

MAX_GRAPH_ROWS = 2048  # a larger pass takes longer than its launches do


class GraphPadding(NamedTuple):
    """The further rows are in no text, and are stored in the spare slot."""

    rows: int
    runs: int
    spare_slot: int


class PackedTexts(NamedTuple):
    """Texts on the device. The other tensors are views of `indices`, so that one copy renews them all."""

    texts: Texts
    rows: Tensor
    indices: Tensor
    positions: Tensor
    lengths: Tensor  # of each row's text
    slots: Tensor
    numbers: Tensor  # of the rows
    runs: Tensor  # as in `PackedStep`, where `numbers` is the table of blocks that hold one row each

    @classmethod
    def of(
        cls, texts: Texts, device: torch.device, run_length: int, padding: GraphPadding | None = None
    ) -> "PackedTexts":
        count = len(texts.rows)
        firsts = itertools.accumulate(texts.lengths, initial=0)
        runs = [
            Run(first + position, min(run_length, length - position), position, first)
            for first, length in zip(firsts, texts.lengths, strict=False)
            for position in range(0, length, run_length)
        ]
        rows, run_count, spare_slot = padding or (count, len(runs), 0)
        indices = np.zeros(4 * rows + RUN_FIELDS * run_count, np.int64)
        positions, lengths, slots, numbers = indices[: 4 * rows].reshape(4, rows)
        positions[:count] = texts.positions
        lengths[:count] = np.repeat(texts.lengths, texts.lengths)
        slots[:] = spare_slot
        slots[:count] = 0 if texts.slots is None else texts.slots
        numbers[:] = np.arange(rows)
        indices[4 * rows :][: RUN_FIELDS * len(runs)] = np.ravel(runs)
        on_device = to_device(indices, device)
        given = texts.rows
        if not isinstance(given, Tensor):
            given = to_device(given if given.ndim > 1 else given.astype(np.int64), device)
        *by_row, own_runs = on_device.tensor_split([rows, 2 * rows, 3 * rows, 4 * rows])
        return cls._make([texts, given, on_device, *by_row, own_runs.view(-1, RUN_FIELDS)])


class ReferenceEncoder:
    def __init__(self, backend: "ReferenceBackend", loaded: LoadedProgram) -> None:
        self._backend = backend
        self._loaded = loaded

    def encode(self, texts: Texts) -> Tensor:
        whole = self.begin(texts)
        whole.advance(1)
        return whole.result

    def begin(self, text: Texts) -> EncoderPass:
        return self._pass(PackedTexts.of(text, self._backend.device, self._backend.run_length))

    def _pass(self, packed: PackedTexts) -> "_Pass":
        backend = self._backend
        length = max(MAX_GRAPH_ROWS, *packed.texts.lengths)  # so a graph's table serves all texts that fit it
        for rotary in self._loaded.program.rotaries:
            if len(backend.rotary_tables.get(rotary, ())) < length:
                backend.rotary_tables[rotary] = rotary.table(0, length).to(backend.device)
        return _Pass(backend, self._loaded, packed)


class _Pass:
    def __init__(self, backend: "ReferenceBackend", loaded: LoadedProgram, packed: PackedTexts) -> None:
        self.alive: dict[Value, Tensor] = {}
        self._backend = backend
        self._loaded = loaded
        self._packed = packed
        self._done = 0

    @property
    def result(self) -> Tensor:
        return self.alive[self._loaded.program.values[-1]]

    @torch.inference_mode()
    def advance(self, share: float) -> None:
        program = self._loaded.program
        self._backend.segments = Segments([], [])  # or it would take the adapters of the decoder's last step
        for value in program.values[self._done : int(share * len(program.values))]:
            self.alive[value] = self._compute(value, [self.alive[x] for x in value.inputs])
            self._done += 1
            for dead in [each for each in self.alive if program.last_readers.get(each) is value]:
                del self.alive[dead]

    def _compute(self, value: Value, inputs: list[Tensor]) -> Tensor:
        backend, loaded, packed = self._backend, self._loaded, self._packed
        match value:
            case nodes.Input():
                return packed.rows.to(backend.dtype, copy=True)
            case nodes.AttendWithin():
                bias = loaded.parameters[value.bias] if value.bias else packed.texts.bias
                return backend.attend_within(value, inputs, packed, bias)
            case nodes.Store(cache=cache):
                heads = (x.unflatten(1, (-1, cache.key_dim)) for x in inputs)
                backend.caches[loaded.layers[value]].write(packed.slots, *heads)
                return inputs[0].new_empty(len(packed.slots), 0)
        return backend.compute(value, loaded, inputs, packed.rows, packed.positions)
