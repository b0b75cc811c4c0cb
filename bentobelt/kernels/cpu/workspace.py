"""Running instructions. Every use of the CPU's kernels goes through an `Executable`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bentobelt.kernels.cpu import buffers, records
from bentobelt.kernels.cpu.buffers import SPARE_ROWS, Buffer, Instruction, Rows
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH, round_up
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.thread_pool import ThreadPool
from bentobelt.kernels.cpu.weights import MAX_INPUTS


class Workspace:
    """The threads and the memory of executables that run one at a time. Memory is taken only as it is touched."""

    def __init__(self, threads: int) -> None:
        self.thread_pool = ThreadPool(threads)
        self.step = np.zeros(1, records.STEP)
        self.version = 0  # it changes whenever the memory has moved
        self.scratch = _floats(threads, MAX_INPUTS)  # a row of inputs, which is more than a band of gates and ups
        self._rows = 0
        self._buffers: dict[Buffer, Tensor] = {}

    @cached_property
    def by_thread(self) -> list["Workspace"]:
        """As many as it has threads, each with no thread but its caller's."""
        return [Workspace(1) for _ in range(self.thread_pool.threads)]

    def reserve(self, rows: int, scratch_floats: int = 0) -> None:
        if rows > self._rows:
            self._rows = max(rows, 2 * self._rows)
            self._buffers.clear()
            self.version += 1
        if scratch_floats > self.scratch.shape[1]:
            self.scratch = _floats(self.thread_pool.threads, round_up(2 * scratch_floats, WIDTH))
            self.version += 1

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = _floats(self._rows + SPARE_ROWS, buffer.width)
        return self._buffers[buffer]


class Executable:
    """Instructions as the kernels read them. Each run is given tensors for the rows that are `outside`."""

    def __init__(
        self, workspace: Workspace, instructions: Sequence[Instruction], outside: Collection[Rows] = ()
    ) -> None:
        self.workspace = workspace
        self._instructions = instructions  # they keep alive all that the records point to
        self._scratch_floats = max(each.scratch_floats for each in instructions)
        self._version = -1
        self._records = np.zeros(len(instructions) + 1, records.OP)  # the last stays END
        self._uses: dict[Buffer | Rows, list[tuple[np.void, str, int]]] = defaultdict(list)
        homes = buffers.assign(instructions, outside)
        self._buffers = {home for home in homes.values() if isinstance(home, Buffer)}
        self._result = homes[instructions[-1].out]
        for instruction, record in zip(instructions, self._records, strict=False):
            record["code"] = instruction.code
            record["step"] = workspace.step.ctypes.data
            record["rows"] = workspace.step[instruction.out.count_field].ctypes.data
            record["width"] = instruction.out.width
            self._uses[homes[instruction.out]].append((record, "out", instruction.column))
            for name, value in instruction.fields.items():
                if isinstance(value, Rows):
                    self._uses[homes[value.whole]].append((record, name, value.column))
                elif value is not None:
                    record[name] = value.data_ptr() if isinstance(value, Tensor) else value

    @property
    def result(self) -> Tensor:
        """The buffer that its last instruction writes. The next run of any executable may overwrite it."""
        assert isinstance(self._result, Buffer)
        return self.workspace.buffer(self._result)

    def run(self, rows: int, outside: Mapping[Rows, Tensor] | None = None, **fields: float) -> None:
        """`fields` are set in every instruction."""
        workspace = self.workspace
        workspace.reserve(rows if self._buffers else 0, self._scratch_floats)
        if self._version != workspace.version:
            self._version = workspace.version
            self._records["scratch"] = workspace.scratch.data_ptr()
            self._records["scratch_stride"] = workspace.scratch.stride(0) * FLOAT_BYTES
            self._link({each: workspace.buffer(each) for each in self._buffers})
        self._link(outside or {})
        for name, value in fields.items():
            self._records[name] = value
        workspace.step["row_count"] = rows
        workspace.thread_pool.run(self._records)

    def _link(self, tensors: Mapping[Buffer, Tensor] | Mapping[Rows, Tensor]) -> None:
        for home, tensor in tensors.items():
            for record, name, column in self._uses[home]:
                record[name] = tensor.data_ptr() + column * FLOAT_BYTES
                record[f"{name}_stride"] = tensor.stride(0) * FLOAT_BYTES


def _floats(rows: int, width: int) -> Tensor:
    return pages(rows * width * FLOAT_BYTES).view(torch.float32).view(rows, width)
