"""The kernel interface on a CPU. `compile` records a forward pass once, as a program that every step replays."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.batch import Batch, Span
from bentobelt.kernels.cpu import program, tile
from bentobelt.kernels.cpu.dense import BAND, row_step
from bentobelt.kernels.cpu.isa import FEATURES, HAS_FLOAT16, ISA, TALL, WIDTH
from bentobelt.kernels.cpu.team import Team
from bentobelt.kernels.interface import Attention, Capacity, Forward

KINDS = {
    torch.float32: tile.FLOAT32,
    torch.bfloat16: tile.BFLOAT16,
    torch.float16: tile.FLOAT16,
    torch.int16: tile.SCALED,
}
RUN_LENGTH = 2 * TALL  # prompt tokens that attend together, reading each key once
ARENA = 64 << 20
SLICE = 512  # outputs that are packed at once, so that no float32 copy of a whole matrix is made


def fastest(stored: torch.dtype) -> torch.dtype:
    """The dtype, as wide as this one, that this CPU multiplies fastest. An x86 does twice as many int16 as floats."""
    has_integers = tile.PAIR_PRODUCTS[ISA.lanes][0] in FEATURES
    has_own = stored == torch.float32 or (stored == torch.bfloat16 and ISA.pairs)
    return torch.int16 if has_integers and not has_own else stored


def weight_kind(dtype: torch.dtype) -> int:
    """How the tile multiplies weights of this dtype."""
    return tile.PAIRS if ISA.pairs and dtype == torch.bfloat16 else KINDS[dtype]


def _padded(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def _pages(size: int, huge: bool = False) -> torch.Tensor:
    """Zeroed, aligned bytes that take memory only once they are touched."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _scaled(weight: torch.Tensor) -> torch.Tensor:
    """Each row as int16, and its float32 step as two more, as `dense.scale` writes activations."""
    weight = weight.detach().to(torch.float32, copy=True)
    length = weight.norm(dim=1, keepdim=True).numpy()
    largest = weight.abs().amax(1, keepdim=True).numpy()
    steps = torch.from_numpy(row_step(length, largest))
    return torch.cat([weight.div_(steps).round_().to(torch.int16), steps.view(torch.int16)], 1)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@dataclass(frozen=True)
class Rows:
    data: torch.Tensor  # [the most rows, width and padding]
    width: int
    count: str  # the field of STEP that says how many rows there are


@dataclass(frozen=True)
class Matrix:
    panels: torch.Tensor  # as `tile` describes them
    bias: torch.Tensor | None
    depth: int
    inputs: int
    outputs: int
    gated: bool


@dataclass(frozen=True)
class Layer:
    attention: Attention
    keys: torch.Tensor
    values: torch.Tensor


class CpuKernels:
    """Weights and the KV cache are kept in `dtype`, but beside int16 the cache is 16-bit floats. Rows are float32."""

    block_size = WIDTH

    def __init__(self, dtype: torch.dtype, capacity: Capacity, threads: int) -> None:
        self._dtype = torch.float32 if dtype == torch.float16 and not HAS_FLOAT16 else dtype
        self._kind = weight_kind(self._dtype)
        half = tile.FLOAT16 if HAS_FLOAT16 else tile.BFLOAT16
        self._cache_kind = half if dtype == torch.int16 else KINDS[self._dtype]
        self._narrow = self._kind in (tile.PAIRS, tile.SCALED)
        self._capacity, self._team = capacity, Team(threads)
        self._step = np.zeros(1, program.STEP)
        self._ops: list[dict[str, Any]] = []
        self._buffers: dict[tuple[Any, ...], Rows] = {}
        self._scratch_floats = 2 * BAND * WIDTH
        self._arena = torch.empty(0, dtype=torch.uint8)

    def matrix(self, *parts: torch.Tensor, bias: torch.Tensor | None = None, gated: bool = False) -> Matrix:
        inputs, pack = parts[0].shape[1], 2 if self._narrow else 1
        sides = list(parts) if gated or len(parts) == 1 else [torch.cat(parts)]
        outputs, depth = len(sides[0]), -(-inputs // pack)
        shape = (_padded(outputs) // WIDTH, len(sides), depth + (self._kind == tile.SCALED), WIDTH, pack)
        panels = self._allocate(int(np.prod(shape)) * self._dtype.itemsize).view(self._dtype).view(shape)
        for side, weight in enumerate(sides):
            if outputs % WIDTH or inputs % pack:
                weight = torch.nn.functional.pad(weight, (0, -inputs % pack, 0, -outputs % WIDTH))
            for rows, target in zip(weight.split(SLICE), panels[:, side].split(SLICE // WIDTH), strict=True):
                rows = _scaled(rows) if self._kind == tile.SCALED else rows
                target.copy_(rows.view(len(target), WIDTH, -1, pack).transpose(1, 2))
        if bias is not None:
            bias = torch.nn.functional.pad(bias.float().view(len(sides), -1), (0, -outputs % WIDTH))
            bias = bias.view(len(sides), -1, WIDTH).transpose(0, 1).contiguous()
        return Matrix(panels, bias, depth, inputs, outputs, gated)

    def vector(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def layer(self, attention: Attention) -> Layer:
        size = _padded(self._capacity.cache_tokens) * attention.kv_heads * _padded(attention.dim) * self._dtype.itemsize
        row = _padded(self._capacity.context) + _padded(attention.dim) + 4 * WIDTH + 16
        self._scratch_floats = max(self._scratch_floats, RUN_LENGTH * attention.heads // attention.kv_heads * row)
        return Layer(attention, _pages(size), _pages(size))

    def embed(self, table: Matrix) -> Rows:
        out = self._buffer("embed", table.inputs, "row_count")
        return self._record(program.EMBED, out, out, kind=self._kind, weights=table.panels, depth=table.depth)

    def norm(self, x: Rows, gain: torch.Tensor, eps: float) -> Rows:
        return self._record(program.NORM, x, self._buffer("norm", x.width, x.count), weights=gain, eps=eps)

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        if self._narrow:
            x = self._record(program.NARROW, x, self._buffer("narrow", x.width, x.count), kind=self._kind)
        code = program.GATED if matrix.gated else program.LINEAR
        out = add_to or self._buffer(code, matrix.outputs, x.count)
        fields = {"weights": matrix.panels, "depth": matrix.depth, "bias": matrix.bias}
        return self._record(code, x, out, kind=self._kind, add=add_to is not None, **fields)

    def attend(self, qkv: Rows, layer: Layer) -> Rows:
        width = layer.attention.heads * layer.attention.dim
        queries, out = self._buffer("queries", width, qkv.count), self._buffer("attend", width, qkv.count)
        fields = vars(layer.attention) | {"queries": queries.data, "keys": layer.keys, "values": layer.values}
        self._record(program.STORE, qkv, out, kind=self._cache_kind, **fields)
        return self._record(program.ATTEND, qkv, out, kind=self._cache_kind, **fields)

    def wanted(self, x: Rows) -> Rows:
        return self._record(program.GATHER, x, self._buffer(x.data.data_ptr(), x.width, "wanted_count"))

    def compile(self, forward: Callable[[], Rows]) -> Forward:
        logits = forward()
        stride = _padded(self._scratch_floats) * 4
        scratch = _pages(self._team.threads * stride)
        ops = np.zeros(len(self._ops) + 1, program.OP)
        for op, fields in zip(ops, self._ops, strict=False):
            fields |= {"step": self._step.ctypes.data, "scratch": scratch, "scratch_stride": stride}
            for name, value in fields.items():  # `self._ops` keeps alive all that these addresses point to
                op[name] = _address(value) if value is None or isinstance(value, torch.Tensor) else value
        table = logits.data.numpy()

        def run(spans: Sequence[Span]) -> torch.Tensor:
            batch = Batch.pack(spans, WIDTH, RUN_LENGTH)
            self._check(batch)
            arrays = (getattr(batch, name).ctypes.data for name in program.STEP_ARRAYS)
            self._step[0] = (len(batch.tokens), len(batch.wanted), len(batch.runs), *arrays)
            self._team.run(ops)
            return torch.from_numpy(table[: len(batch.wanted), : logits.width])

        return run

    def _check(self, batch: Batch) -> None:
        """The kernels check no bounds."""
        most = self._capacity
        if len(batch.tokens) > most.step_tokens or batch.positions.max() >= most.context:
            raise ValueError(f"a step is over its capacity: {most}")

    def _allocate(self, size: int) -> torch.Tensor:
        """Weights lie end to end in huge pages, in the order that they are read."""
        if size > len(self._arena):
            self._arena = _pages(max(size, ARENA), huge=True)
        piece, self._arena = self._arena[:size], self._arena[-(-size // 64) * 64 :]
        return piece

    def _buffer(self, role: object, width: int, count: str) -> Rows:
        """Layers reuse one buffer for each role. The odd stride keeps a tile's rows in different cache sets."""
        if (role, width, count) not in self._buffers:
            stride = _padded(width) + (16 if _padded(width) % 32 == 0 else 0)
            data = _pages(self._capacity.step_tokens * stride * 4).view(torch.float32).view(-1, stride)
            self._buffers[role, width, count] = Rows(data, width, count)
        return self._buffers[role, width, count]

    def _record(self, code: int, x: Rows, out: Rows, **fields: Any) -> Rows:
        rows = self._step[out.count].ctypes.data
        strides = {"x_stride": x.data.stride(0) * 4, "out_stride": out.data.stride(0) * 4}
        self._ops.append(
            {"code": code, "rows": rows, "x": x.data, "out": out.data, "width": out.width} | strides | fields
        )
        return out


class CpuSampler:
    """Draws tokens for any model whose logits are on the CPU."""

    def __init__(self, vocabulary: int, threads: int) -> None:
        self._team, stride = Team(threads), _padded(5 * vocabulary) * 4
        self._scratch, self._rows = _pages(threads * stride), np.zeros(1, np.int64)
        self._ops = np.zeros(2, program.OP)
        self._ops[["code", "width", "rows"]][0] = program.SAMPLE, vocabulary, self._rows.ctypes.data
        self._ops[["scratch", "scratch_stride"]][0] = self._scratch.data_ptr(), stride
        self._changing = self._ops[["x", "x_stride", "out", "draws", "masks", "mask_stride"]]

    def sample(self, logits: torch.Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> list[int]:
        tokens = np.empty(len(draws), np.int32)
        self._rows[0] = len(draws)
        addresses = (array.ctypes.data for array in (tokens, draws, masks))
        self._changing[0] = logits.data_ptr(), logits.stride(0) * 4, *addresses, masks.strides[0]
        self._team.run(self._ops)
        drawn: list[int] = tokens.tolist()
        return drawn
