"""The kernel interface on a CPU. `compile` records a forward pass once, as a program that every step replays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.adapters import SiteWeights, pack, stacked
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import buffers, kv, lowrank, operations, program, sampling
from bentobelt.kernels.cpu.buffers import Operation, Rows
from bentobelt.kernels.cpu.isa import HAS_FLOAT16, WIDTH
from bentobelt.kernels.cpu.kv import AttentionState
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.steps import CurrentStep
from bentobelt.kernels.cpu.team import Team
from bentobelt.kernels.cpu.weights import KINDS, CpuPacker, Matrix
from bentobelt.kernels.interface import Attention, Capacity, Forward
from bentobelt.lowrank import Update


class CpuKernels(CpuPacker):
    """Rows are float32."""

    block_size = WIDTH

    def __init__(self, dtype: torch.dtype, capacity: Capacity, threads: int) -> None:
        super().__init__(dtype)
        self._capacity = capacity
        self._team = Team(threads)
        self._step = CurrentStep(capacity, threads)
        self._scratch_floats = operations.SCRATCH_FLOATS
        self._adapter_dtype = torch.float16 if HAS_FLOAT16 and dtype != torch.float32 else torch.float32
        self._sites: dict[Matrix, operations.Sites] = {}
        self._site_count = 0
        # A program holds only addresses. These keep alive all that they point to.
        self._operations: list[Operation] = []
        self._buffers: dict[Rows, torch.Tensor] = {}
        self._scratch: torch.Tensor

    def vector(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def attention_state(self, attention: Attention) -> AttentionState:
        state = kv.attention_state(attention, self.dtype, self._capacity)
        self._scratch_floats = max(self._scratch_floats, state.scratch_floats)
        self._step.kv_heads = attention.kv_heads
        return state

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> torch.Tensor:
        def sites() -> Iterator[SiteWeights]:
            for matrix, own in updates.items():
                a, b = stacked(own)
                a = lowrank.in_panels(a)
                for number, section in enumerate(matrix.sections, self._sites[matrix].first):
                    yield SiteWeights(number, a, b[: section.outputs])
                    a = a[:0]
                    b = b[section.outputs :]

        return pack(sites(), self._site_count, WIDTH, self._adapter_dtype, partial(pages, huge=True))

    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        return self._extend(operations.embed(table, scale))

    def norm(self, x: Rows, norm_weight: torch.Tensor, eps: float) -> Rows:
        return self._record(program.NORM, x, Rows(x.width, x.count_field), weights=norm_weight, eps=eps)

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        if matrix not in self._sites:
            self._sites[matrix] = operations.Sites(self._site_count, KINDS[self._adapter_dtype])
            self._site_count += len(matrix.sections)
        return self._extend(*operations.linear(x, matrix, add_to, self._sites[matrix]))

    def add(self, x: Rows, add_to: Rows, scale: float = 1.0) -> Rows:
        return self._extend(operations.add(x, add_to, scale))

    def softcap(self, x: Rows, cap: float) -> Rows:
        out = Rows(x.width, x.count_field)
        return self._extend(Operation(program.SOFTCAP, None, out, {"softcap": cap}, in_place=x))

    def attend(self, qkv: Rows, state: AttentionState) -> Rows:
        queries = self._record(program.STORE, qkv, Rows(state.query_width, qkv.count_field), **state.fields)
        return self._record(program.ATTEND, queries, Rows(state.query_width, qkv.count_field), **state.fields)

    def logit_rows(self, x: Rows) -> Rows:
        return self._record(program.GATHER, x, Rows(x.width, "logit_row_count"))

    def compile(self, forward: Callable[[], Rows]) -> Forward:
        result = forward()
        self._buffers = buffers.assign(self._operations, result, self._capacity.step_tokens)
        self._scratch = operations.scratch(self._team.threads, self._scratch_floats)
        ops = operations.encode(self._operations, self._step.record, self._scratch)
        operations.link(self._operations, ops, self._buffers)
        logits = self._buffers[result].numpy()

        def run(spans: Sequence[Span]) -> torch.Tensor:
            self._step.begin(spans)
            self._step.adapt(spans)
            packed = self._step.packed
            if len(packed.tokens) > self._capacity.step_tokens:  # the kernels check no bounds
                raise ValueError(f"a step is over its capacity: {self._capacity}")
            self._team.run(ops)
            return torch.from_numpy(logits[: len(packed.logit_rows), : result.width])

        return run

    def _record(self, code: int, x: Rows, out: Rows, /, **fields: torch.Tensor | float | None) -> Rows:
        return self._extend(Operation(code, x, out, fields))

    def _extend(self, *more: Operation) -> Rows:
        self._operations += more
        return more[-1].out


class CpuSampler:
    """Draws tokens for any model whose logits are on the CPU."""

    def __init__(self, vocabulary: int, threads: int) -> None:
        self._team = Team(threads)
        self._scratch = operations.scratch(threads, sampling.SCRATCH_ROWS * vocabulary)
        self._row_count = np.zeros(1, np.int64)
        self._ops = np.zeros(2, program.OP)  # the second stays END
        op = self._ops[0]
        op["code"] = program.SAMPLE
        op["width"] = vocabulary
        op["rows"] = self._row_count.ctypes.data
        op["scratch"] = self._scratch.data_ptr()
        op["scratch_stride"] = operations.stride(self._scratch)

    def sample(self, logits: torch.Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> torch.Tensor:
        tokens = np.empty(len(draws), np.int32)
        self._row_count[0] = len(draws)
        op = self._ops[0]
        op["x"] = logits.data_ptr()
        op["x_stride"] = operations.stride(logits)
        op["out"] = tokens.ctypes.data
        op["draws"] = draws.ctypes.data
        op["masks"] = masks.ctypes.data
        op["mask_stride"] = masks.strides[0]
        self._team.run(self._ops)
        return torch.from_numpy(tokens)
