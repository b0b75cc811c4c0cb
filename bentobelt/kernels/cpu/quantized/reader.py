"""Walking through a panel of quantized weights, in LLVM IR. `layout.py` says how a panel lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bentobelt.kernels.cpu.calls import LookupArguments, TileArguments
from bentobelt.kernels.cpu.isa import HALF_BYTES
from bentobelt.kernels.cpu.quantized import dots
from bentobelt.kernels.cpu.quantized.layout import LINE, LINES, PIECES, Layout, Piece
from bentobelt.kernels.cpu.vectors import I8, I64, Vectors, constant

HALVES = (0, 1)  # of a panel's columns, each a vector


class Step(NamedTuple):
    header: Any  # the address of its block
    index: Any  # within that block


class Scales(NamedTuple):
    """A step's, as a vector for each half of the columns."""

    scales: list[Any]
    offsets: list[Any] | None


class Cursor:
    """An address that moves on."""

    def __init__(self, builder: ir.IRBuilder, start: Any) -> None:
        self._b = builder
        self._place = cgutils.alloca_once(builder, I64)
        builder.store(start, self._place)

    def take(self, size: Any) -> Any:
        """The address of the next `size` bytes."""
        address = self._b.load(self._place)
        self._b.store(self._b.add(address, I64(size) if isinstance(size, int) else size), self._place)
        return address


class PanelReader:
    """Walks through one panel."""

    def __init__(self, v: Vectors, layout: Layout, shift: int, given: TileArguments | LookupArguments) -> None:
        self._v = v
        self._layout = layout
        self._shift = shift
        self._given = given
        self._width = 2 * v.lanes
        self._cursor = Cursor(v.b, given.panel)

    @contextmanager
    def steps(self) -> Iterator[Step]:
        with cgutils.for_range(self._v.b, self._given.blocks):
            header = self._cursor.take(self._layout.header_bytes(self._width))
            with cgutils.for_range(self._v.b, self._given.steps) as step:
                yield Step(header, step.index)

    @contextmanager
    def chunks(self) -> Iterator[list[dots.LoadLine]]:
        """Each of a step's chunks, as its lines."""
        count = self._given.chunks if self._layout.long_steps else I64(1)
        with cgutils.for_range(self._v.b, count):
            chunk = self._cursor.take(self._layout.chunk_bytes(self._width))
            yield [partial(self._levels, chunk, line) for line in range(self._layout.chunk // LINE)]

    def scales(self, step: Step) -> Scales:
        scales = [self._factor(step, 0, half) for half in HALVES]
        return Scales(scales, [self._factor(step, 1, half) for half in HALVES] if self._layout.has_offsets else None)

    def column_scales(self) -> list[Any]:
        """Once the steps have been read."""
        address = self._cursor.take(0)
        return [self._v.load(self._v.floats, address, half * self._v.size) for half in HALVES]

    def _factor(self, step: Step, which: int, half: int) -> Any:
        v = self._v
        layout = self._layout
        floats = v.load_halves(step.header, (which * self._width + half * v.lanes) * HALF_BYTES)
        if not layout.multipliers:
            return floats
        start = (layout.floats * HALF_BYTES + which * layout.multipliers) * self._width + half * v.lanes
        own = v.b.add(step.header, v.b.mul(step.index, I64(self._width)))
        multipliers = v.load(ir.VectorType(I8, v.lanes), own, start)
        return v.b.fmul(floats, v.b.sitofp(multipliers, v.floats))

    def _levels(self, chunk: Any, line: int) -> list[Any]:
        v = self._v
        codes = self._codes(chunk, line)
        if self._layout.levels:
            table = [level ^ self._shift for level in self._layout.levels]
            return [v.look_up(table, each) for each in codes]
        return [v.b.xor(each, constant(v.bytes, self._shift)) for each in codes]  # 128 less, as a signed byte

    def _codes(self, chunk: Any, line: int) -> list[Any]:
        v = self._v
        bits = self._layout.bits
        unit, line = divmod(line, LINES)
        halves = PIECES[bits][2 * line : 2 * line + 2]
        stored = {}
        for index in sorted({piece.stored for pieces in halves for piece in pieces}):
            stored[index] = v.pin(v.load(v.words, chunk, (unit * bits + index) * v.size))  # or it is loaded twice

        def joined(pieces: list[Piece]) -> Any:
            words = reduce(v.b.xor, [v.b.lshr(stored[each.stored], constant(v.words, each.shift)) for each in pieces])
            return v.b.and_(v.b.bitcast(words, v.bytes), constant(v.bytes, 2**bits - 1))

        return [joined(pieces) for pieces in halves]
