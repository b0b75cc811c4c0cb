"""The matrix product alone on a CPU: a short program for each matrix, run on tensors."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.cpu import operations, program
from bentobelt.kernels.cpu.buffers import Operation, Rows, padded_width
from bentobelt.kernels.cpu.isa import TALL, WIDTH, round_up
from bentobelt.kernels.cpu.team import Team
from bentobelt.kernels.cpu.weights import CpuPacker, Matrix

CROWDED_FLOATS = 512  # rows that are a multiple of this apart fall into the same few sets of the L1 cache


class _Program(NamedTuple):
    x: Rows
    operations: list[Operation]
    ops: NDArray[np.void]
    reads_floats: bool  # whether a tile reads x itself, and not a rounded copy


class CpuProducts(CpuPacker):
    """One caller at a time. A row's result has the same bits whatever other rows come with it."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(dtype)
        self.team = Team(threads)
        self._step = np.zeros(1, program.STEP)
        self._scratch = operations.scratch(threads, operations.SCRATCH_FLOATS)
        self._programs: dict[Matrix, _Program] = {}

    def multiply(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        rows, inputs = x.shape
        if inputs != matrix.inputs:
            raise ValueError(f"rows of {inputs} do not fit a matrix of {matrix.outputs} by {matrix.inputs}")
        prepared = self._programs.get(matrix) or self._prepare(matrix)
        is_crowded = prepared.reads_floats and rows > 1 and x.stride(0) % CROWDED_FLOATS == 0
        if is_crowded or x.dtype != torch.float32 or x.stride(1) != 1:
            x = _empty(rows, padded_width(prepared.x))[:, :inputs].copy_(x)
        return self._run(prepared.operations, prepared.ops, {prepared.x: x}, rows)

    def lookup(self, tokens: torch.Tensor, table: Matrix) -> torch.Tensor:
        numbers = tokens.numpy()
        if len(numbers) and (numbers.min() < 0 or numbers.max() >= table.outputs):
            raise IndexError(f"a token is outside the table's {table.outputs} rows")
        numbers = numbers.astype(np.int32)
        self._step["tokens"] = numbers.ctypes.data
        embed = [operations.embed(table, scale=1)]
        return self._run(embed, operations.encode(embed, self._step, self._scratch), {}, len(numbers))

    def _prepare(self, matrix: Matrix) -> _Program:
        x = Rows(matrix.inputs, "row_count")
        linear = operations.linear(x, matrix, add_to=None)
        reads_floats = any(each.code == program.LINEAR and each.x is x for each in linear)
        self._programs[matrix] = _Program(x, linear, operations.encode(linear, self._step, self._scratch), reads_floats)
        return self._programs[matrix]

    def _run(
        self, steps: list[Operation], ops: NDArray[np.void], buffers: dict[Rows, torch.Tensor], rows: int
    ) -> torch.Tensor:
        for operation in steps:
            out = operation.out
            if operation.in_place:
                buffers[out] = buffers[operation.in_place]
            elif operation.code in (program.LINEAR, program.EMBED):
                buffers[out] = _empty(rows, round_up(out.width + out.spare, WIDTH))
            else:
                buffers[out] = _empty(rows + TALL, padded_width(out))
        operations.link(steps, ops, buffers)
        self._step["row_count"] = rows
        self.team.run(ops)
        result = buffers[out]
        return result if result.shape[1] == out.width else result[:, : out.width].contiguous()


def _empty(rows: int, width: int) -> torch.Tensor:
    return torch.empty(rows, width, dtype=torch.float32, device="cpu")
