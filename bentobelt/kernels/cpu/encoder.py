"""A layer of BERT's kind as one program, which attends within each text of a padded batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.kernels.cpu import buffers, encoding, operations, program
from bentobelt.kernels.cpu.buffers import Operation, Rows
from bentobelt.kernels.cpu.team import Team
from bentobelt.kernels.cpu.weights import Matrix

PIECE_ROWS = 384  # of whole texts, that go through a layer together. More would not stay in the caches


class Norm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float


@dataclass(frozen=True, eq=False)
class EncoderLayer:
    """Attention, and then an MLP with an exact GELU. Each is added to its input, and the sum is normed."""

    heads: int
    qkv: Matrix
    attention_out: Matrix
    attention_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix
    mlp_norm: Norm


class Piece(NamedTuple):
    rows: NDArray[np.int32]  # where its tokens are in the padded batch
    runs: NDArray[np.void]  # a `program.RUN` for each text


class _Program(NamedTuple):
    operations: list[Operation]
    ops: NDArray[np.void]


def pieces(is_seen: NDArray[np.bool_], skips_masked: bool) -> list[Piece]:
    """From [texts, positions]. A text's tokens that are seen come first, and its run's `position` counts them."""
    texts, positions = is_seen.shape
    seen = is_seen.sum(1)
    if skips_masked:
        rows = np.flatnonzero(is_seen)
        seen = lengths = seen[seen > 0]
    else:
        rows = (np.argsort(~is_seen, axis=1, kind="stable") + positions * np.arange(texts)[:, None]).ravel()
        lengths = np.full(texts, positions)
    found = []
    for group in _groups(lengths.tolist()):
        runs = np.zeros(len(group), program.RUN)
        runs["rows"] = group
        runs["first_row"] = np.cumsum(group) - group
        runs["position"] = seen[: len(group)]
        found.append(Piece(rows[: sum(group)].astype(np.int32), runs))
        rows = rows[sum(group) :]
        seen = seen[len(group) :]
    return found


def _groups(lengths: list[int]) -> Iterator[list[int]]:
    group: list[int] = []
    for length in lengths:
        if group and sum(group) + length > PIECE_ROWS:
            yield group
            group = []
        group.append(length)
    if group:
        yield group


class CpuEncoder:
    """One caller at a time. Layers of one shape share their buffers."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._step = np.zeros(1, program.STEP)
        self._max_rows = 0
        self._programs: dict[EncoderLayer, _Program] = {}
        self._buffers: dict[tuple[int, ...], list[torch.Tensor]] = {}  # by the widths of a program's values
        self._scratches: dict[int, torch.Tensor] = {}  # by size

    def run(
        self, layer: EncoderLayer, x: torch.Tensor, batch: list[Piece], position_bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """x is [texts * positions, width], and so is the result, which is zero in rows that no piece has.

        Both are contiguous float32. `position_bias` is [heads, positions, positions], and is added to the scores.
        """
        if x.shape[1] != layer.qkv.inputs:  # the kernels check no bounds
            raise ValueError(f"rows of {x.shape[1]} do not fit a layer of width {layer.qkv.inputs}")
        self._make_room(max((len(piece.rows) for piece in batch), default=0))
        ops = (self._programs.get(layer) or self._prepare(layer)).ops
        out = torch.from_numpy(np.zeros(x.shape, np.float32))  # torch's own would wake its threads
        first = ops[0]
        first["x"] = x.data_ptr()
        first["x_stride"] = operations.stride(x)
        last = ops[-2]
        last["out"] = out.data_ptr()
        last["out_stride"] = operations.stride(out)
        ops["position_bias"] = 0 if position_bias is None else position_bias.data_ptr()
        ops["bias_side"] = 0 if position_bias is None else position_bias.shape[-1]
        for piece in batch:
            self._step["row_count"] = len(piece.rows)
            self._step["logit_rows"] = piece.rows.ctypes.data
            self._step["cohort_count"] = len(piece.runs)
            self._step["runs"] = piece.runs.ctypes.data
            self._team.run(ops)
        return out

    def _make_room(self, rows: int) -> None:
        if rows > self._max_rows or not self._max_rows:
            self._max_rows = 2 * max(rows, PIECE_ROWS)
            self._programs.clear()
            self._buffers.clear()
            self._scratches.clear()

    def _prepare(self, layer: EncoderLayer) -> _Program:
        recorded = _record(layer)
        values = [operation.out for operation in recorded]
        widths = tuple(buffers.padded_width(rows) for rows in values)
        if widths not in self._buffers:
            assigned = buffers.assign(recorded, values[-1], self._max_rows)
            self._buffers[widths] = [assigned[rows] for rows in values]
        size = max(operations.SCRATCH_FLOATS, encoding.scratch_floats(self._max_rows, _head_dim(layer)))
        if size not in self._scratches:
            self._scratches[size] = operations.scratch(self._team.threads, size)
        ops = operations.encode(recorded, self._step, self._scratches[size])
        operations.link(recorded, ops, dict(zip(values, self._buffers[widths], strict=True)))
        self._programs[layer] = _Program(recorded, ops)
        return self._programs[layer]


def _head_dim(layer: EncoderLayer) -> int:
    return layer.attention_out.inputs // layer.heads


def _record(layer: EncoderLayer) -> list[Operation]:
    """The first reads the padded batch, and the last writes one."""
    recorded: list[Operation] = []

    def then(*more: Operation) -> Rows:
        recorded.extend(more)
        return more[-1].out

    def normed(x: Rows, norm: Norm, scatters: bool) -> Rows:
        fields: operations.Fields = {"weights": norm.weight, "bias": norm.bias, "eps": norm.eps, "scatters": scatters}
        return then(Operation(program.LAYER_NORM, x, Rows(x.width, "row_count"), fields))

    dim = _head_dim(layer)
    attention = {"heads": layer.heads, "kv_heads": layer.heads, "dim": dim, "scale": dim**-0.5}
    x = then(Operation(program.GATHER, None, Rows(layer.qkv.inputs, "row_count"), {}))
    qkv = then(*operations.linear(x, layer.qkv, add_to=None))
    mixed = then(Operation(program.ATTEND_WITHIN, qkv, Rows(layer.heads * dim, "row_count"), attention))
    x = then(*operations.linear(mixed, layer.attention_out, add_to=x))
    x = normed(x, layer.attention_norm, scatters=False)
    hidden = then(*operations.linear(x, layer.mlp_in, add_to=None))
    hidden = then(Operation(program.GELU, None, Rows(hidden.width, "row_count", hidden.spare), {}, in_place=hidden))
    x = then(*operations.linear(hidden, layer.mlp_out, add_to=x))
    normed(x, layer.mlp_norm, scatters=True)
    return recorded
