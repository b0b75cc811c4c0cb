"""An encoder on a PyTorch device. Its pass can stop after any operation."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Value
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.interface import LoadedProgram
from bentobelt.kernels.reference import attention
from bentobelt.kernels.transfers import to_device

if TYPE_CHECKING:
    from bentobelt.kernels.reference.backend import ReferenceBackend


class ReferenceEncoder:
    def __init__(self, backend: "ReferenceBackend", loaded: LoadedProgram) -> None:
        self._backend = backend
        self._loaded = loaded

    def encode(self, texts: Texts) -> Tensor:
        whole = self.begin(texts)
        whole.advance(1)
        return whole.result

    def begin(self, text: Texts) -> "_Pass":
        backend = self._backend
        length = max(text.lengths)
        for rotary in self._loaded.program.rotaries:
            if len(backend.rotary_tables.get(rotary, ())) < length:
                backend.rotary_tables[rotary] = rotary.table(0, length).to(backend.device)
        return _Pass(backend, self._loaded, text)


class _Pass:
    def __init__(self, backend: "ReferenceBackend", loaded: LoadedProgram, texts: Texts) -> None:
        self.alive: dict[Value, Tensor] = {}
        self._backend = backend
        self._loaded = loaded
        self._texts = texts
        self._rows = to_device(texts.rows if texts.rows.ndim > 1 else texts.rows.astype(np.int64), backend.device)
        self._positions = to_device(texts.positions.astype(np.int64), backend.device)
        self._done = 0

    @property
    def result(self) -> Tensor:
        return self.alive[self._loaded.program.values[-1]]

    @torch.inference_mode()
    def advance(self, share: float) -> None:
        program = self._loaded.program
        for value in program.values[self._done : int(share * len(program.values))]:
            self.alive[value] = self._compute(value, [self.alive[x] for x in value.inputs])
            self._done += 1
            for dead in [each for each in self.alive if program.last_readers.get(each) is value]:
                del self.alive[dead]

    def _compute(self, value: Value, inputs: list[Tensor]) -> Tensor:
        backend, loaded, texts = self._backend, self._loaded, self._texts
        match value:
            case nodes.Input():
                return self._rows.to(backend.dtype, copy=True)
            case nodes.AttendWithin():
                bias = loaded.parameters[value.bias] if value.bias else texts.bias
                return attention.within_texts(value, inputs, texts, self._positions, bias)
            case nodes.Store(cache=cache):
                assert texts.slots is not None
                slots = to_device(texts.slots.astype(np.int64), backend.device)
                backend.caches[loaded.layers[value]].write(
                    slots, *(x.unflatten(1, (-1, cache.key_dim)) for x in inputs)
                )
                return inputs[0].new_empty(len(slots), 0)
        return backend.compute(value, loaded, inputs, self._rows, self._positions)
