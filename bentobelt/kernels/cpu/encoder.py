"""Running an encoder: short texts together and at once, or a long one a part at a time."""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bentobelt.graph import nodes
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.cpu import encoding, records
from bentobelt.kernels.cpu.buffers import SPARE_ROWS, Buffer, Instruction, Rows, padded_width
from bentobelt.kernels.cpu.isa import FLOAT_BYTES
from bentobelt.kernels.cpu.lowering import Lowering
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.workspace import Executable, Workspace

PIECE_ROWS = 384  # of whole texts, that go through together. More would not stay in the caches
MAX_APART = 768  # rows of a piece that one thread may take alone
MIN_PART = 96  # rows of a stage. Fewer would spend too long on laying out the keys
MAX_PART = 1536

Memory = dict[Buffer, Tensor]


class CpuEncoder:
    def __init__(self, workspace: Workspace, program: Program, lowered: Lowering) -> None:
        self._workspace = workspace
        self._lowered = lowered
        self._dim = max((each.head_dim for each in program.values if isinstance(each, nodes.AttendWithin)), default=0)
        self._result = Rows(lowered.result.width)
        self._instructions = [*lowered.instructions, Instruction(records.COPY, self._result, {"x": lowered.result})]
        self._whole = self._executable(workspace)
        self._spare_memory: Memory = {}

    def encode(self, texts: Texts) -> Tensor:
        out = torch.from_numpy(np.empty((len(texts.rows), self._result.width), np.float32))
        threads = self._workspace.thread_pool.threads
        self._lowered.rotary.fill(max(texts.lengths, default=0))
        pieces = sorted(_pieces(texts.lengths, texts.seen or texts.lengths), key=lambda piece: -piece.rows)

        def work(executable: Executable, unread: Iterator[_Piece]) -> None:
            for first, runs in unread:
                self.run(executable, texts, first, runs, {self._result: out})

        # Threads that each take pieces of their own wait for none, and share no rows between their caches.
        apart = [piece for piece in pieces if piece.rows <= MAX_APART]
        apart = apart[: len(apart) // threads * threads] if threads > 1 else []
        if apart:
            unread = iter(apart)
            with ThreadPoolExecutor(threads - 1, "bentobelt-encoder") as pool:
                others = [pool.submit(work, executable, unread) for executable in self._by_thread[1:]]
                work(self._by_thread[0], unread)
                for other in others:
                    other.result()
        taken = {piece.first for piece in apart}
        work(self._whole, (piece for piece in pieces if piece.first not in taken))
        return out

    @cached_property
    def _by_thread(self) -> list[Executable]:
        return [self._executable(each) for each in self._workspace.by_thread]

    def _executable(self, workspace: Workspace) -> Executable:
        return Executable(workspace, self._instructions, [self._lowered.given, self._result])

    def begin(self, text: Texts) -> "_Pass":
        self._lowered.rotary.fill(len(text.rows))
        rows = len(text.rows) + SPARE_ROWS
        memory = self._spare_memory
        self._spare_memory = {}
        for buffer in self.stages.homes.values():
            if len(memory.get(buffer, ())) < rows:
                memory[buffer] = pages(rows * buffer.width * FLOAT_BYTES).view(torch.float32).view(rows, -1)
        result = torch.from_numpy(np.empty((len(text.rows), self._result.width), np.float32))
        homes = {each: memory[buffer] for each, buffer in self.stages.homes.items()}
        begun = _Pass(self, text, homes | {self._result: result}, result)
        weakref.finalize(begun, setattr, self, "_spare_memory", memory)  # new memory is slow to touch
        return begun

    @cached_property
    def stages(self) -> "_Stages":
        return _Stages(self._workspace, self._instructions, self._lowered.given)

    def run(
        self,
        executable: Executable,
        texts: Texts,
        first: int,
        runs: list[tuple[int, ...]],
        outside: Mapping[Rows, Tensor],
    ) -> None:
        """On the rows from `first` on, as many as the runs have. Those are as in `encoding.attend_within`."""
        workspace = executable.workspace
        step = workspace.step[0]
        table = np.array(runs, np.int32)
        longest = max(seen for _, _, seen, _ in runs)
        step["runs"] = table.ctypes.data
        step["prefix_group_count"] = len(runs)
        for name, array in (("tokens", texts.rows), ("positions", texts.positions), ("slots", texts.slots)):
            step[name] = 0 if array is None else array[first:].ctypes.data
        tensors = {rows: tensor[first:] for rows, tensor in outside.items()}
        if texts.rows.ndim > 1:
            tensors[self._lowered.given] = torch.from_numpy(texts.rows[first:])
        bias = texts.bias
        fields = {} if bias is None else {"position_bias": bias.data_ptr(), "reach": bias.shape[1] // 2}
        workspace.reserve(0, encoding.scratch_floats(longest, self._dim))
        executable.run(runs[-1][0] + runs[-1][1], tensors, **fields)


class _Piece(NamedTuple):
    first: int  # of its rows among those of all texts
    runs: list[tuple[int, ...]]

    @property
    def rows(self) -> int:
        return self.runs[-1][0] + self.runs[-1][1]


def _pieces(lengths: Sequence[int], seen: Sequence[int]) -> Iterator[_Piece]:
    runs: list[tuple[int, ...]] = []
    first = 0
    row = 0
    for length, own in zip(lengths, seen, strict=True):
        if runs and row + length > PIECE_ROWS:
            yield _Piece(first, runs)
            first += row
            runs, row = [], 0
        runs.append((row, length, own, row))
        row += length
    if runs:
        yield _Piece(first, runs)


class _Stages:
    """The instructions, cut before each attention. Within a stage, a row needs no other but for its keys and values.

    The rows that pass from one stage to another have their `homes` in each pass's own memory.
    """

    def __init__(self, workspace: Workspace, instructions: list[Instruction], given: Rows) -> None:
        cuts = [index for index, each in enumerate(instructions) if each.code == records.ATTEND_WITHIN]
        stages = [instructions[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(instructions)])]
        self.homes = _crossing(stages)
        outside = {*self.homes, instructions[-1].out}
        self.executables = [Executable(workspace, stage, [given, *outside]) for stage in stages]
        self.used = [{rows for each in stage for rows in _uses(each)} & outside for stage in stages]
        # A stage's time is taken to follow the size of its weights.
        sizes = [1 + sum(_weight_bytes(each) for each in stage) for stage in stages]
        self.ends = [total / sum(sizes) for total in itertools.accumulate(sizes)]


def _uses(instruction: Instruction) -> list[Rows]:
    return [rows.whole for rows in (*instruction.inputs.values(), instruction.in_place, instruction.out) if rows]


def _weight_bytes(instruction: Instruction) -> int:
    weights = instruction.fields.get("weights")
    return weights.nbytes if instruction.code == records.LINEAR and isinstance(weights, Tensor) else 0


def _crossing(stages: list[list[Instruction]]) -> dict[Rows, Buffer]:
    """A buffer is given out again only after the whole stage of its last use."""
    roots: dict[Rows, Rows] = {}  # whose memory each takes over
    lifetimes: dict[Rows, list[int]] = {}  # by root, in order
    for number, stage in enumerate(stages):
        for instruction in stage:
            roots[instruction.out] = roots[instruction.in_place] if instruction.in_place else instruction.out
            for rows in _uses(instruction):
                lifetimes.setdefault(roots.setdefault(rows, rows), [number, number])[1] = number
    busy_until: dict[Buffer, int] = {}
    homes = {}
    for root, (first, last) in lifetimes.items():
        if first < last:
            buffers = (Buffer(padded_width(root), number) for number in itertools.count())
            homes[root] = next(each for each in buffers if busy_until.get(each, -1) < first)
            busy_until[homes[root]] = last
    return {rows: homes[root] for rows, root in roots.items() if root in homes}


class _Pass:
    def __init__(self, encoder: CpuEncoder, text: Texts, memory: Mapping[Rows, Tensor], result: Tensor) -> None:
        self.result = result
        self._encoder = encoder
        self._text = text
        self._memory = memory
        self._stage = 0
        self._row = 0

    def advance(self, share: float) -> None:
        stages = self._encoder.stages
        length = len(self._text.rows)
        while self._stage < len(stages.ends):
            start = stages.ends[self._stage - 1] if self._stage else 0
            due = length * (share - start) / (stages.ends[self._stage] - start)
            stop = min(self._row + MAX_PART, length if share >= 1 else min(length, int(due)))
            if stop < min(length, self._row + MIN_PART):
                return
            outside = {rows: self._memory[rows] for rows in stages.used[self._stage]}
            run = (0, stop - self._row, length, -self._row)
            self._encoder.run(stages.executables[self._stage], self._text, self._row, [run], outside)
            self._stage += stop // length
            self._row = stop % length
