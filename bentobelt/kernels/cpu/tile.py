"""The register tile, which does every matrix product and both halves of attention. It is written in LLVM IR.

A panel is [depth, WIDTH] weights, contiguous. In a panel of PAIRS or SCALED each entry is two 16-bit weights that
follow each other in depth, and so is each activation. PAIRS are bfloat16. SCALED are integers: one more line holds
each column's scale as a float32, and one more entry holds each row's. See `rounding.quantize` for why no sum overflows.
SHORTS and BYTES are the KV cache's pairs of integers. They meet pairs of int16, and their sums are written as int32.
"""

from collections.abc import Container
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bentobelt.kernels.cpu import native
from bentobelt.kernels.cpu.calls import call
from bentobelt.kernels.cpu.isa import (
    CACHE_LINE_BYTES,
    FEATURES,
    FLOAT_BYTES,
    HALF_BYTES,
    ISA,
    TALL,
    WIDTH,
    Isa,
    kernel,
)
from bentobelt.kernels.cpu.vectors import F16, F32, I8, I16, I32, I64, Vectors, begin_function, constant, emit_prefetch

KINDS = range(7)
FLOAT32, BFLOAT16, FLOAT16, PAIRS, SCALED, SHORTS, BYTES = KINDS
INTEGER_KINDS = (SCALED, SHORTS, BYTES)
CACHE_KINDS = (FLOAT32, SHORTS, BYTES)
# What is in the output is replaced, or added to the finished sums, or (for CACHE_KINDS) is what the sums start from.
REPLACE, ADD, RESUME = range(3)


def entry_bytes(kind: int) -> int:
    return HALF_BYTES if kind in (BFLOAT16, FLOAT16, BYTES) else FLOAT_BYTES


_entry_bytes = kernel(entry_bytes)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()  # llvmlite has no such type

# Numba lets LLVM regroup any product that has no flags of its own, and each row count could be grouped differently.
IN_ORDER = ("contract", "nsz")
HIGH_HALF = -(1 << 16)  # 0xFFFF0000, as an int32


# The tile's operands. Every field is an int64, and addresses and strides are in bytes.
class Input(NamedTuple):
    address: int
    stride: int


class Panel(NamedTuple):
    """It comes in pieces, as the KV cache does: piece i is at address + table[i] * piece_stride."""

    address: int
    depth: int
    table: int  # the address of int32s, with a spare one at the end
    piece_stride: int
    piece_depth: int
    ahead: int  # while one piece is read, the next is prefetched from this many bytes on


class Output(NamedTuple):
    address: int
    stride: int
    add: int  # REPLACE, ADD or RESUME


class Emitter(Vectors):
    """Writes the tile's loops for one kind of weight and every row count into one function.

    Here the operands' fields are LLVM values. `pace` is the bytes that are prefetched for each line that is read.
    """

    def __init__(self, builder: ir.IRBuilder, isa: Isa, features: Container[str]) -> None:
        super().__init__(builder, isa.lanes, features)
        self.isa = isa

    def emit(self, kind: int) -> None:
        """The builder's function has the arguments of `multiply_rows`, field by field."""
        given = iter(self.b.function.args)
        rows, pace = next(given), next(given)
        x = Input._make(islice(given, len(Input._fields)))
        panel = Panel._make(islice(given, len(Panel._fields)))
        out = Output._make(given)
        for count in self.cases(rows, range(1, self.isa.rows + 1)):
            sums = self._first_sums(kind, count, out)
            self._accumulate(kind, sums, pace, x, panel)
            self._finish(kind, sums, x, panel, out)
        self.b.ret_void()

    def _first_sums(self, kind: int, rows: int, out: Output) -> list[list[Any]]:
        """Where the sums are: two vectors for each row."""
        b = self.b
        vector = self.words if kind in INTEGER_KINDS else self.floats
        sums = [[cgutils.alloca_once_value(b, vector(None)) for _ in range(2)] for _ in range(rows)]
        if kind in CACHE_KINDS:
            with b.if_then(b.icmp_signed("==", out.add, I64(RESUME)), likely=False):
                for row, places in enumerate(sums):
                    for half, place in enumerate(places):
                        b.store(self.load(vector, self._row(out, row), half * self.size), place)
        return sums

    def _accumulate(self, kind: int, sums: list[list[Any]], pace: Any, x: Input, panel: Panel) -> None:
        """The loop over depth."""
        b = self.b
        rows = len(sums)
        with cgutils.for_range_slice(b, I64(0), panel.depth, panel.piece_depth) as (first, index):
            piece = self._piece_address(panel, index)
            next_piece = self._piece_address(panel, b.add(index, I64(1)))
            left = b.sub(panel.depth, first)
            entries = [self._at(self._row(x, row), F32, first) for row in range(rows)]
            lines = b.select(b.icmp_signed("<", left, panel.piece_depth), left, panel.piece_depth)
            with cgutils.for_range(b, lines) as line:
                self._prefetch(kind, b.add(next_piece, panel.ahead), b.mul(line.index, pace))
                columns = self._load_line(kind, piece, line.index)
                for row in range(rows):
                    entry = self.broadcast(b.load(b.gep(entries[row], [line.index])))
                    for column, total in zip(columns, sums[row], strict=True):
                        b.store(self._multiply_add(kind, entry, column, b.load(total)), total)
                    self.keep_order()  # or LLVM would load every row first, and run out of registers

    def _finish(self, kind: int, sums: list[list[Any]], x: Input, panel: Panel, out: Output) -> None:
        """Turn integer sums back into floats, and write every row out."""
        b = self.b
        if kind == SCALED:  # its panel is in one piece
            column_scales = self._load_line(kind, panel.address, panel.depth)
        for row, places in enumerate(sums):
            totals = [b.load(place) for place in places]
            if kind == SCALED:
                row_scale = self.broadcast(b.load(self._at(self._row(x, row), F32, panel.depth)))
                for half, column_scale in enumerate(column_scales):
                    total = b.sitofp(totals[half], self.floats)
                    total = b.fmul(total, column_scale, flags=IN_ORDER)
                    totals[half] = b.fmul(total, row_scale, flags=IN_ORDER)
            self._store(kind, totals, self._row(out, row), out.add)

    def _piece_address(self, panel: Panel, index: Any) -> Any:
        b = self.b
        number = b.sext(b.load(self._at(panel.table, I32, index)), I64)
        return b.add(panel.address, b.mul(number, panel.piece_stride))

    def _row(self, operand: Input | Output, row: int) -> Any:
        return self.b.add(operand.address, self.b.mul(operand.stride, I64(row)))

    def _line_bytes(self, kind: int) -> int:
        return self.isa.width * entry_bytes(kind)

    def _prefetch(self, kind: int, address: Any, offset: Any) -> None:
        for cache_line in range(0, self._line_bytes(kind), CACHE_LINE_BYTES):
            emit_prefetch(self.b, self._at(address, I8, self.b.add(offset, I64(cache_line))))

    def _load_line(self, kind: int, piece: Any, line: Any) -> list[Any]:
        """One line of a panel as two vectors: its even and odd columns for bfloat16, else its two halves."""
        b = self.b
        stored = ir.VectorType({FLOAT16: F16, BYTES: I16}.get(kind, F32), self.isa.lanes)
        start = self._at(piece, I8, b.mul(line, I64(self._line_bytes(kind))))
        place = b.bitcast(start, stored.as_pointer())
        if kind == BFLOAT16:
            return self._widen_bfloat16(b.load(place, align=HALF_BYTES))
        halves = [b.load(b.gep(place, [I64(half)]), align=HALF_BYTES) for half in (0, 1)]
        if kind == FLOAT16:
            return [b.fpext(half, self.floats) for half in halves]
        if kind == BYTES:
            return [b.sext(b.bitcast(half, ir.VectorType(I8, self.isa.width)), self.shorts) for half in halves]
        return halves

    def _widen_bfloat16(self, pairs: Any) -> list[Any]:
        """The first of each pair, and the second. A bfloat16 is the high half of a float32."""
        b = self.b
        words = b.bitcast(pairs, self.words)
        first = b.shl(words, constant(self.words, 16))
        second = b.and_(words, constant(self.words, HIGH_HALF))
        return [b.bitcast(first, self.floats), b.bitcast(second, self.floats)]

    def _multiply_add(self, kind: int, x: Any, w: Any, total: Any) -> Any:
        b = self.b
        if kind in INTEGER_KINDS:
            return self.add_short_pairs(total, x, w)
        if kind != PAIRS:
            return self.multiply_add(x, w, total)
        if "avx512bf16" in self.features:
            halves = ir.VectorType(BF16, self.isa.width)
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            return self.call(name, self.floats, total, b.bitcast(w, halves), b.bitcast(x, halves))
        x_first, x_second = self._widen_bfloat16(x)
        w_first, w_second = self._widen_bfloat16(w)
        total = self.multiply_add(x_second, w_second, total)  # in the instruction's order
        return self.multiply_add(x_first, w_first, total)

    def _store(self, kind: int, sums: list[Any], address: Any, add: Any) -> None:
        b = self.b
        order = list(range(self.isa.width))
        if kind == BFLOAT16:  # interleave the even columns and the odd ones again
            order = [column // 2 + column % 2 * self.isa.lanes for column in order]
        line = b.shuffle_vector(sums[0], sums[1], ir.VectorType(I32, self.isa.width)(order))
        line = b.bitcast(line, ir.VectorType(F32, self.isa.width))
        self.write(line, address, b.icmp_signed("==", add, I64(ADD)))

    def _at(self, address: Any, element: Any, index: Any) -> Any:
        return self.b.gep(self.b.inttoptr(address, element.as_pointer()), [index])


def module(kind: int, isa: Isa, features: Container[str]) -> ir.Module:
    made = ir.Module()
    arguments = len(("rows", "pace", *Input._fields, *Panel._fields, *Output._fields))
    Emitter(begin_function(made, "multiply", arguments), isa, features).emit(kind)
    return made


@cache
def address_for(kind: int) -> int:
    """Of this kind's tile, which is compiled when a model first needs it, and stays loaded."""
    return native.cached(f"tile {kind}", lambda: native.tile_code(module(kind, ISA, FEATURES))).address("multiply")


@kernel
def line_bytes(kind: int) -> int:
    return int(WIDTH * _entry_bytes(kind))


@kernel
def whole_panel(op: Any, address: int, depth: int, ahead: int) -> Panel:
    """In one piece. With a stride of 0, any address will do as its table, and the step's is in the cache."""
    return Panel(address, depth, table=op.step, piece_stride=0, piece_depth=depth, ahead=ahead)


@kernel
def multiply_rows(tile: int, rows: int, pace: int, x: Input, panel: Panel, out: Output) -> None:
    """Up to TALL of them."""
    call(tile, (rows, pace, x, panel, out))


@kernel
def multiply(tile: int, kind: int, rows: int, x: Input, panel: Panel, out: Output) -> None:
    """out[rows, WIDTH] = x[rows, depth] @ panel[depth, WIDTH], each sum taken in order of depth."""
    tiles = (rows + TALL - 1) // TALL
    pace = (line_bytes(kind) + tiles - 1) // tiles  # each tile prefetches its share, so memory is busy throughout
    row = 0
    for index in range(tiles):
        tiles_left = tiles - index
        count = (rows - row + tiles_left - 1) // tiles_left  # the rows are shared evenly
        ahead = panel.ahead + index * pace * panel.piece_depth
        tile_x = Input(x.address + row * x.stride, x.stride)
        tile_panel = Panel(panel.address, panel.depth, panel.table, panel.piece_stride, panel.piece_depth, ahead)
        tile_out = Output(out.address + row * out.stride, out.stride, out.add)
        multiply_rows(tile, count, pace, tile_x, tile_panel, tile_out)
        row += count
