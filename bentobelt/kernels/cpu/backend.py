"""The kernel interface on a CPU. `compile` records a forward pass once, as a program that every step replays."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.batch import PackedStep, Span
from bentobelt.kernels.cpu import buffers, dense, kv, program, sampling, weights
from bentobelt.kernels.cpu.buffers import Operation, Rows
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HAS_FLOAT16, WIDTH, round_up
from bentobelt.kernels.cpu.kv import RUN_LENGTH, AttentionState
from bentobelt.kernels.cpu.memory import Arena, pages
from bentobelt.kernels.cpu.team import Team
from bentobelt.kernels.cpu.weights import Matrix
from bentobelt.kernels.interface import Attention, Capacity, Forward


class CpuKernels:
    """Weights and the KV cache are kept in `dtype`, but beside int16 the cache is 16-bit floats. Rows are float32."""

    block_size = WIDTH

    def __init__(self, dtype: torch.dtype, capacity: Capacity, threads: int) -> None:
        if dtype == torch.float16 and not HAS_FLOAT16:
            dtype = torch.float32
        self._dtype = dtype
        self._kind = weights.weight_kind(dtype)
        self._capacity = capacity
        self._team = Team(threads)
        self._arena = Arena()
        self._step = np.zeros(1, program.STEP)
        self._scratch_floats = dense.SCRATCH_FLOATS
        # A program holds only addresses. These keep alive all that they point to.
        self._operations: list[Operation] = []
        self._buffers: dict[Rows, torch.Tensor] = {}
        self._scratch: torch.Tensor

    def matrix(self, *parts: torch.Tensor, bias: torch.Tensor | None = None, gate: str | None = None) -> Matrix:
        return weights.pack(parts, bias, bool(gate), self._dtype, self._arena)

    def vector(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def attention_state(self, attention: Attention) -> AttentionState:
        state = kv.attention_state(attention, self._dtype, self._capacity)
        self._scratch_floats = max(self._scratch_floats, state.scratch_floats)
        return state

    def embed(self, table: Matrix) -> Rows:
        out = Rows(table.inputs, "row_count")
        return self._record(program.EMBED, None, out, kind=self._kind, weights=table.panels, depth=table.depth)

    def norm(self, x: Rows, norm_weight: torch.Tensor, eps: float) -> Rows:
        return self._record(program.NORM, x, Rows(x.width, x.count_field), weights=norm_weight, eps=eps)

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        if self._kind in weights.PAIRED_KINDS:
            x = self._record(program.NARROW, x, Rows(x.width, x.count_field), kind=self._kind)
        code = program.GATED if matrix.gated else program.LINEAR
        out = Rows(matrix.outputs, x.count_field)
        return self._record(
            code, x, out, add_to, kind=self._kind, weights=matrix.panels, depth=matrix.depth, bias=matrix.bias
        )

    def attend(self, qkv: Rows, state: AttentionState) -> Rows:
        queries = self._record(program.STORE, qkv, Rows(state.query_width, qkv.count_field), **state.fields)
        return self._record(program.ATTEND, queries, Rows(state.query_width, qkv.count_field), **state.fields)

    def logit_rows(self, x: Rows) -> Rows:
        return self._record(program.GATHER, x, Rows(x.width, "logit_row_count"))

    def compile(self, forward: Callable[[], Rows]) -> Forward:
        result = forward()
        self._buffers = buffers.assign(self._operations, result, self._capacity.step_tokens)
        self._scratch = _scratch(self._team.threads, self._scratch_floats)
        ops = np.zeros(len(self._operations) + 1, program.OP)  # the last stays END
        for index, operation in enumerate(self._operations):
            self._encode(operation, ops[index])
        logits = self._buffers[result].numpy()

        def run(spans: Sequence[Span]) -> torch.Tensor:
            packed = PackedStep.pack(spans, WIDTH, RUN_LENGTH)
            self._check(packed)
            self._begin(packed)
            self._team.run(ops)
            return torch.from_numpy(logits[: len(packed.logit_rows), : result.width])

        return run

    def _record(
        self, code: int, x: Rows | None, out: Rows, add_to: Rows | None = None, /, **fields: torch.Tensor | float | None
    ) -> Rows:
        self._operations.append(Operation(code, x, out, fields, add_to))
        return out

    def _encode(self, operation: Operation, op: np.void) -> None:
        """Fill in one record of the program. What is not set stays 0."""
        out = self._buffers[operation.out]
        op["code"] = operation.code
        op["step"] = self._step.ctypes.data
        op["rows"] = self._step[operation.out.count_field].ctypes.data
        op["out"] = out.data_ptr()
        op["out_stride"] = _stride(out)
        op["width"] = operation.out.width
        op["add"] = operation.add_to is not None
        op["scratch"] = self._scratch.data_ptr()
        op["scratch_stride"] = _stride(self._scratch)
        if operation.x is not None:
            x = self._buffers[operation.x]
            op["x"] = x.data_ptr()
            op["x_stride"] = _stride(x)
        for name, value in operation.fields.items():
            if isinstance(value, torch.Tensor):
                op[name] = value.data_ptr()
            elif value is not None:
                op[name] = value

    def _check(self, packed: PackedStep) -> None:
        """The kernels check no bounds."""
        capacity = self._capacity
        if len(packed.tokens) > capacity.step_tokens or packed.positions.max() >= capacity.context:
            raise ValueError(f"a step is over its capacity: {capacity}")

    def _begin(self, packed: PackedStep) -> None:
        step = self._step[0]
        step["row_count"] = len(packed.tokens)
        step["logit_row_count"] = len(packed.logit_rows)
        step["run_count"] = len(packed.runs)
        step["tokens"] = packed.tokens.ctypes.data
        step["positions"] = packed.positions.ctypes.data
        step["slots"] = packed.slots.ctypes.data
        step["logit_rows"] = packed.logit_rows.ctypes.data
        step["runs"] = packed.runs.ctypes.data
        step["tables"] = packed.tables.ctypes.data


class CpuSampler:
    """Draws tokens for any model whose logits are on the CPU."""

    def __init__(self, vocabulary: int, threads: int) -> None:
        self._team = Team(threads)
        self._scratch = _scratch(threads, sampling.SCRATCH_ROWS * vocabulary)
        self._row_count = np.zeros(1, np.int64)
        self._ops = np.zeros(2, program.OP)  # the second stays END
        op = self._ops[0]
        op["code"] = program.SAMPLE
        op["width"] = vocabulary
        op["rows"] = self._row_count.ctypes.data
        op["scratch"] = self._scratch.data_ptr()
        op["scratch_stride"] = _stride(self._scratch)

    def sample(self, logits: torch.Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> list[int]:
        tokens = np.empty(len(draws), np.int32)
        self._row_count[0] = len(draws)
        op = self._ops[0]
        op["x"] = logits.data_ptr()
        op["x_stride"] = _stride(logits)
        op["out"] = tokens.ctypes.data
        op["draws"] = draws.ctypes.data
        op["masks"] = masks.ctypes.data
        op["mask_stride"] = masks.strides[0]
        self._team.run(self._ops)
        drawn: list[int] = tokens.tolist()
        return drawn


def _scratch(threads: int, floats: int) -> torch.Tensor:
    """A row for each thread."""
    return pages(threads * round_up(floats, WIDTH) * FLOAT_BYTES).view(torch.float32).view(threads, -1)


def _stride(rows: torch.Tensor) -> int:
    return rows.stride(0) * FLOAT_BYTES
