"""The register tile, which does every matrix product and both halves of attention. It is written in LLVM IR.

A panel is [depth, WIDTH] weights, contiguous. In a panel of PAIRS or SCALED each entry is two 16-bit weights that
follow each other in depth, and so is each activation. PAIRS are bfloat16. SCALED are integers: one more line holds
each column's step as a float32, and one more entry holds each row's. See `dense.scale` for why no sum overflows.
"""

from collections.abc import Container
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bentobelt.kernels.cpu.isa import FEATURES, HAS_FLOAT16, ISA, TALL, WIDTH, Isa, kernel

FLOAT32, BFLOAT16, FLOAT16, PAIRS, SCALED = range(5)
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
# By lanes: the CPU feature, and its instruction that multiplies pairs of int16 and adds each two products.
PAIR_PRODUCTS = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()  # llvmlite has no such type


class Emitter:
    """Writes the tile's loops for every kind of weight and every row count into one function."""

    def __init__(self, builder: ir.IRBuilder, isa: Isa, features: Container[str]) -> None:
        self.b, self.isa, self.features = builder, isa, features
        self.floats, self.words = ir.VectorType(F32, isa.lanes), ir.VectorType(I32, isa.lanes)

    def emit(self, kind: Any, rows: Any, *arguments: Any) -> None:
        b, done = self.b, self.b.append_basic_block()
        switch = b.switch(b.add(b.mul(kind, I64(16)), rows), done)
        for each in [FLOAT32, BFLOAT16, SCALED] + [FLOAT16] * HAS_FLOAT16 + [PAIRS] * self.isa.pairs:
            for count in range(1, self.isa.rows + 1):
                case = b.append_basic_block()
                switch.add_case(I64(each * 16 + count), case)
                b.position_at_end(case)
                self._tile(each, count, *arguments)
                b.branch(done)
        b.position_at_end(done)

    def _tile(self, kind: int, rows: int, *arguments: Any) -> None:
        pace, x, x_stride, w, depth, blocks, block_stride, block_depth, ahead, out, out_stride, add = arguments
        b = self.b
        step = self.isa.width * (2 if kind in (BFLOAT16, FLOAT16) else 4)
        zero = (self.words if kind == SCALED else self.floats)(None)
        sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2)] for _ in range(rows)]

        def piece(index: Any) -> Any:
            return b.add(w, b.mul(b.sext(b.load(self._at(blocks, I32, index)), I64), block_stride))

        with cgutils.for_range_slice(b, I64(0), depth, block_depth) as (first, index):
            here, following = piece(index), piece(b.add(index, I64(1)))
            left = b.sub(depth, first)
            xs = [self._at(b.add(x, b.mul(x_stride, I64(row))), F32, first) for row in range(rows)]
            with cgutils.for_range(b, b.select(b.icmp_signed("<", left, block_depth), left, block_depth)) as loop:
                for line in range(0, step, 64):
                    soon = self._at(b.add(following, ahead), I8, b.add(b.mul(loop.index, pace), I64(line)))
                    self._call("llvm.prefetch.p0", ir.VoidType(), soon, I32(0), I32(3), I32(1))
                columns = self._load(kind, self._at(here, I8, b.mul(loop.index, I64(step))))
                for row in range(rows):
                    spread = self._spread(b.gep(xs[row], [loop.index]))
                    for column, total in zip(columns, sums[row], strict=True):
                        b.store(self._multiply_add(kind, spread, column, b.load(total)), total)
                    # An empty asm holds this order. LLVM would load every row first, and run out of registers.
                    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        if kind == SCALED:  # its panel is in one piece
            steps = self._load(kind, self._at(w, I8, b.mul(depth, I64(step))))
        for row in range(rows):
            totals = [b.load(total) for total in sums[row]]
            if kind == SCALED:
                own = self._spread(self._at(b.add(x, b.mul(x_stride, I64(row))), F32, depth))
                totals = [b.fmul(b.sitofp(totals[half], self.floats), b.fmul(steps[half], own)) for half in (0, 1)]
            self._store(kind, totals, b.add(out, b.mul(out_stride, I64(row))), add)

    def _spread(self, place: Any) -> Any:
        one = self.b.insert_element(self.floats(None), self.b.load(place), I32(0))
        return self.b.shuffle_vector(one, one, self.words(None))

    def _load(self, kind: int, place: Any) -> list[Any]:
        """One line of a panel as two vectors: its even and odd columns for bfloat16, else its two halves."""
        b = self.b
        stored = ir.VectorType(ir.HalfType(), self.isa.lanes) if kind == FLOAT16 else self.floats
        place = b.bitcast(place, stored.as_pointer())
        if kind == BFLOAT16:
            return self._widen(b.load(place, align=2))
        halves = [b.load(b.gep(place, [I64(half)]), align=2) for half in (0, 1)]
        return [b.fpext(half, self.floats) for half in halves] if kind == FLOAT16 else halves

    def _widen(self, pairs: Any) -> list[Any]:
        b, lanes, words = self.b, self.isa.lanes, self.b.bitcast(pairs, self.words)
        both = b.shl(words, self.words([16] * lanes)), b.and_(words, self.words([-65536] * lanes))
        return [b.bitcast(each, self.floats) for each in both]

    def _multiply_add(self, kind: int, x: Any, w: Any, total: Any) -> Any:
        if kind == SCALED:
            return self._add_pair_products(x, w, total)
        if kind == PAIRS and "avx512bf16" in self.features:
            halves = ir.VectorType(BF16, self.isa.width)
            operands = (self.b.bitcast(each, halves) for each in (w, x))
            return self._call("llvm.x86.avx512bf16.dpbf16ps.512", self.floats, total, *operands)
        factors = zip(self._widen(x)[::-1], self._widen(w)[::-1], strict=True) if kind == PAIRS else [(x, w)]
        for left, right in factors:
            total = self._call(f"llvm.fmuladd.v{self.isa.lanes}f32", self.floats, left, right, total)
        return total

    def _add_pair_products(self, x: Any, w: Any, total: Any) -> Any:
        b, lanes, (feature, name) = self.b, self.isa.lanes, PAIR_PRODUCTS[self.isa.lanes]
        if feature in self.features:
            halves = ir.VectorType(I16, 2 * lanes)
            products = self._call(f"llvm.x86.{name}", self.words, b.bitcast(x, halves), b.bitcast(w, halves))
            return b.add(total, products)
        words, shift = [b.bitcast(each, self.words) for each in (x, w)], self.words([16] * lanes)
        low, high = (b.ashr(b.shl(each, shift), shift) for each in words), (b.ashr(each, shift) for each in words)
        return b.add(total, b.add(b.mul(*low), b.mul(*high)))

    def _store(self, kind: int, sums: list[Any], out: Any, add: Any) -> None:
        b, lanes, width = self.b, self.isa.lanes, self.isa.width
        order = [column // 2 + column % 2 * lanes if kind == BFLOAT16 else column for column in range(width)]
        line = b.shuffle_vector(*sums, ir.VectorType(I32, width)(order))
        place = b.inttoptr(out, line.type.as_pointer())
        with b.if_else(b.icmp_signed("!=", add, I64(0))) as (adding, replacing):
            with adding:
                b.store(b.fadd(b.load(place, align=4), line), place, align=4)
            with replacing:
                b.store(line, place, align=4)

    def _at(self, address: Any, element: Any, index: Any) -> Any:
        return self.b.gep(self.b.inttoptr(address, element.as_pointer()), [index])

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), arguments)


@intrinsic
def _tile(_: Any, kind: Any, rows: Any, pace: Any, x: Any, w: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        parts = [part for value in values[3:] for part in cgutils.unpack_tuple(builder, value)]
        Emitter(builder, ISA, FEATURES).emit(*values[:3], *parts)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 3, *(types.UniTuple(types.int64, size) for size in (2, 6, 3))), emit


@kernel
def line_bytes(kind: int) -> int:
    return WIDTH * (2 if kind in (BFLOAT16, FLOAT16) else 4)


@kernel
def panel_bytes(kind: int, depth: int) -> int:
    return int((depth + (kind == SCALED)) * line_bytes(kind))


@kernel
def multiply(kind: int, rows: int, x: tuple[int, int], w: tuple[int, ...], out: tuple[int, int, int]) -> None:
    """out[rows, WIDTH] = x[rows, depth] @ panel[depth, WIDTH], each sum taken in order of depth, from zero.

    Addresses and strides are in bytes.
    x:   address, stride.
    w:   address, depth, blocks, block_stride, block_depth, ahead. The panel comes in pieces of `block_depth`
         lines, piece i at address + blocks[i] * block_stride. While one is read, the next is prefetched,
         `ahead` bytes on.
    out: address, stride, and whether to add the finished sums to what is there.
    """
    row, tiles = 0, (rows + TALL - 1) // TALL
    pace = (line_bytes(kind) + tiles - 1) // tiles  # each tile prefetches its share, so memory is busy throughout
    for index in range(tiles):
        count = (rows - row + tiles - index - 1) // (tiles - index)
        panel = (w[0], w[1], w[2], w[3], w[4], w[5] + index * pace * w[4])
        _tile(kind, count, pace, (x[0] + row * x[1], x[1]), panel, (out[0] + row * out[1], out[1], out[2]))
        row += count
