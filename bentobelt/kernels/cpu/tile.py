"""The register tile, which does every matrix product and both halves of attention. It is written in LLVM IR.

A panel is [depth, WIDTH] weights, contiguous. In a panel of PAIRS or SCALED each entry is two 16-bit weights that
follow each other in depth, and so is each activation. PAIRS are bfloat16. SCALED are integers: one more line holds
each column's scale as a float32, and one more entry holds each row's. See `rounding.quantize` for why no sum overflows.
INT8 is for the KV cache: its entries are multiplied as floats, and attention applies their scales.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bentobelt.kernels.cpu.isa import (
    CACHE_LINE_BYTES,
    FEATURES,
    FLOAT_BYTES,
    HALF_BYTES,
    HAS_FLOAT16,
    ISA,
    TALL,
    WIDTH,
    Isa,
    kernel,
)
from bentobelt.kernels.cpu.vectors import F16, F32, I8, I32, I64, Vectors, constant, emit_prefetch, from_ir

EVERY_KIND = range(6)
FLOAT32, BFLOAT16, FLOAT16, PAIRS, SCALED, INT8 = EVERY_KIND
# What is in the output is replaced, or added to the finished sums, or is what the sums start from. Pairs cannot resume.
REPLACE, ADD, RESUME = range(3)
CASES_PER_KIND = 16  # more than any tile has rows, so that a kind and a row count make one number to switch on


def entry_bytes(kind: int) -> int:
    if kind == INT8:
        return 1
    return HALF_BYTES if kind in (BFLOAT16, FLOAT16) else FLOAT_BYTES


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
    """Writes the tile's loops for some kinds of weight and every row count into one function.

    Here the operands' fields are LLVM values. `pace` is the bytes that are prefetched for each line that is read.
    """

    def __init__(self, builder: ir.IRBuilder, isa: Isa, features: Container[str]) -> None:
        super().__init__(builder, isa.lanes, features)
        self.isa = isa

    def emit(self, kinds: Sequence[int], kind: Any, rows: Any, pace: Any, x: Input, panel: Panel, out: Output) -> None:
        row_counts = range(1, self.isa.rows + 1)
        numbers = [each * CASES_PER_KIND + count for each in filter(self._is_possible, kinds) for count in row_counts]
        for number in self.cases(self.b.add(self.b.mul(kind, I64(CASES_PER_KIND)), rows), numbers):
            case_kind, case_rows = divmod(number, CASES_PER_KIND)
            sums = self._first_sums(case_kind, case_rows, out)
            self._accumulate(case_kind, sums, pace, x, panel)
            self._finish(case_kind, sums, x, panel, out)

    def _is_possible(self, kind: int) -> bool:
        if kind == FLOAT16:
            return HAS_FLOAT16
        return kind != PAIRS or self.isa.pairs

    def _first_sums(self, kind: int, rows: int, out: Output) -> list[list[Any]]:
        """Where the sums are: two vectors for each row."""
        b = self.b
        zero = self.words(None) if kind == SCALED else self.floats(None)
        sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2)] for _ in range(rows)]
        if kind in (SCALED, PAIRS):
            return sums
        columns = list(range(self.isa.width))
        halves = [columns[: self.isa.lanes], columns[self.isa.lanes :]]
        if kind == BFLOAT16:
            halves = [columns[0::2], columns[1::2]]
        with b.if_then(b.icmp_signed("==", out.add, I64(RESUME)), likely=False):
            for row, places in enumerate(sums):
                address = b.inttoptr(self._row(out, row), ir.VectorType(F32, self.isa.width).as_pointer())
                line = b.load(address, align=FLOAT_BYTES)
                for place, half in zip(places, halves, strict=True):
                    b.store(b.shuffle_vector(line, line, self.words(half)), place)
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
        stored = ir.VectorType({FLOAT16: F16, INT8: I8}.get(kind, F32), self.isa.lanes)
        start = self._at(piece, I8, b.mul(line, I64(self._line_bytes(kind))))
        place = b.bitcast(start, stored.as_pointer())
        if kind == BFLOAT16:
            return self._widen_bfloat16(b.load(place, align=HALF_BYTES))
        halves = [b.load(b.gep(place, [I64(half)]), align=HALF_BYTES) for half in (0, 1)]
        if kind == FLOAT16:
            return [b.fpext(half, self.floats) for half in halves]
        if kind == INT8:
            return [b.sitofp(half, self.floats) for half in halves]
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
        if kind == SCALED:
            return b.add(total, self.short_pairs(x, w))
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
        self.write(line, address, b.icmp_signed("==", add, I64(ADD)))

    def _at(self, address: Any, element: Any, index: Any) -> Any:
        return self.b.gep(self.b.inttoptr(address, element.as_pointer()), [index])


def _numba_type(operand: Any) -> Any:
    return types.NamedUniTuple(types.int64, len(operand._fields), operand)


def inline_tile(*kinds: int) -> Any:
    """A tile for up to TALL rows, which is written into the kernel that calls it."""

    @from_ir(types.void, types.int64, types.int64, types.int64, *map(_numba_type, (Input, Panel, Output)))
    def tile(b: Any, kind: Any, rows: Any, pace: Any, x: Any, panel: Any, out: Any) -> None:
        x = Input._make(cgutils.unpack_tuple(b, x))
        panel = Panel._make(cgutils.unpack_tuple(b, panel))
        out = Output._make(cgutils.unpack_tuple(b, out))
        Emitter(b, ISA, FEATURES).emit(kinds, kind, rows, pace, x, panel, out)

    return tile


_tile = inline_tile(*EVERY_KIND)


@kernel
def line_bytes(kind: int) -> int:
    return int(WIDTH * _entry_bytes(kind))


@kernel
def whole_panel(op: Any, address: int, depth: int, ahead: int) -> Panel:
    """In one piece. With a stride of 0, any address will do as its table, and the step's is in the cache."""
    return Panel(address, depth, table=op.step, piece_stride=0, piece_depth=depth, ahead=ahead)


@kernel
def multiply(kind: int, rows: int, x: Input, panel: Panel, out: Output) -> None:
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
        _tile(kind, count, pace, tile_x, tile_panel, tile_out)
        row += count
