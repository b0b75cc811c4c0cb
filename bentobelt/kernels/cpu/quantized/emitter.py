"""The two functions that read a panel of quantized weights, in LLVM IR. `layout.py` says how a panel lies.

`multiply` sums a step's products as integers, exactly. It scales that sum and adds it to a float32 total, step after
step, and so gives a row the same bits whatever other rows it has. `cpu/rounding.py` says how its inputs lie.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bentobelt.kernels.cpu import native
from bentobelt.kernels.cpu.calls import LookupArguments, TileArguments
from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, FEATURES, FLOAT_BYTES, HALF_BYTES, ISA, Isa
from bentobelt.kernels.cpu.quantized import dots
from bentobelt.kernels.cpu.quantized.layout import BYTE, LINE, LINES, NIBBLE, UNIT, Layout
from bentobelt.kernels.cpu.records import FACTORS
from bentobelt.kernels.cpu.vectors import F32, I8, I32, I64, Vectors, begin_function, broadcast, constant

HALVES = (0, 1)  # of a panel's columns, each a vector


class Step(NamedTuple):
    header: Any  # the address of its block
    index: Any  # within that block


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

    def scales(self, step: Step) -> list[Any]:
        return [self._factor(step, 0, half) for half in HALVES]

    def offsets(self, step: Step) -> list[Any]:
        return [self._factor(step, 1, half) for half in HALVES]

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
        start = unit * bits * v.size  # a unit has a vector for each bit
        if bits == BYTE:
            return [v.load(v.bytes, chunk, start + (2 * line + half) * v.size) for half in HALVES]
        nibbles = v.pin(v.load(v.shorts, chunk, start + line * v.size))  # or it would be loaded for each half
        codes = [self._field(nibbles, at=half * NIBBLE, bits=NIBBLE, to=0) for half in HALVES]
        if bits == NIBBLE:
            return codes
        more_bits = bits - NIBBLE
        vector, at = divmod(2 * line * more_bits, BYTE)
        high = v.load(v.shorts, chunk, start + (LINES + vector) * v.size)
        return [v.b.or_(codes[half], self._field(high, at + half * more_bits, more_bits, NIBBLE)) for half in HALVES]

    def _field(self, shorts: Any, at: int, bits: int, to: int) -> Any:
        """These bits of each byte, moved to another place in it. x86 can shift nothing smaller than int16."""
        v = self._v
        shift = v.b.lshr if at > to else v.b.shl
        moved = shift(shorts, constant(v.shorts, abs(at - to)))
        return v.b.and_(v.b.bitcast(moved, v.bytes), constant(v.bytes, (2**bits - 1) << to))


class Emitter:
    def __init__(self, layout: Layout, isa: Isa, features: Container[str]) -> None:
        self._layout = layout
        self._isa = isa
        self._features = features
        self._dot = dots.choose(layout, isa, features)

    def module(self) -> ir.Module:
        module = ir.Module()
        v = self._begin(module, "multiply", len(TileArguments._fields))
        given = TileArguments._make(v.b.function.args)
        for rows in v.cases(given.rows, range(1, self._dot.rows + 1)):
            self._multiply(v, given, rows)
        v.b.ret_void()
        v = self._begin(module, "look_up", len(LookupArguments._fields))
        self._look_up(v, LookupArguments._make(v.b.function.args))
        return module

    def _begin(self, module: ir.Module, name: str, arguments: int) -> Vectors:
        return Vectors(begin_function(module, name, arguments), self._isa.lanes, self._features)

    def _multiply(self, v: Vectors, given: TileArguments, rows: int) -> None:
        b = v.b
        dot = self._dot
        panel = PanelReader(v, self._layout, dot.shift, given)
        inputs = Cursor(b, given.inputs)
        factors = Cursor(b, given.factors)
        ahead = Cursor(b, given.ahead)
        totals = [[v.variable(v.floats, dot.totals_in_memory) for _ in HALVES] for _ in range(rows)]
        sums = [[v.variable(v.words, dot.sums_in_memory) for _ in HALVES] for _ in range(rows)]
        for places in totals:
            for place in places:
                b.store(v.floats(None), place)

        with panel.steps() as step:
            step_factors = factors.take(dot.rows * FACTORS.itemsize)
            for row, places in enumerate(sums):
                start = v.words(None)
                if self._layout.zero != dot.shift or self._layout.binary_scales:
                    start = _input_factor(v, step_factors, row, "start", I32)
                for place in places:
                    b.store(start, place)
            with panel.chunks() as lines:
                self._prefetch(v, ahead.take(given.pace))
                chunk_inputs = inputs.take(dot.rows * self._layout.chunk * dot.input_bytes)
                dot.add_chunk(v, lines, partial(self._load_input, v, chunk_inputs), sums)
            self._add_step(v, panel, step, step_factors, sums, totals)
        self._write(v, given, totals, panel.column_scales())

    def _load_input(self, v: Vectors, chunk_inputs: Any, row: int, line: int, word: int) -> Any:
        unit, line = divmod(line, LINES)
        first = (unit * self._dot.rows + row) * UNIT + line * LINE
        return v.broadcast(v.load(I32, chunk_inputs, first * self._dot.input_bytes + word * LINE))

    def _prefetch(self, v: Vectors, address: Any) -> None:
        """As much as a chunk and its share of a header can be."""
        layout = self._layout
        size = layout.chunk_bytes(self._isa.width)
        size += layout.header_bytes(self._isa.width) // max(1, layout.multipliers)
        for offset in range(0, size, CACHE_LINE_BYTES):
            v.prefetch(address, offset)

    def _add_step(
        self, v: Vectors, panel: PanelReader, step: Step, factors: Any, sums: dots.Sums, totals: list[list[Any]]
    ) -> None:
        b = v.b
        scales = panel.scales(step)
        offsets = panel.offsets(step) if self._layout.has_offsets else None
        for row, places in enumerate(totals):
            input_scale = _input_factor(v, factors, row, "scale", F32)
            input_sum = _input_factor(v, factors, row, "sum", F32)
            for half, place in enumerate(places):
                total = b.load(place)
                if offsets:
                    total = v.multiply_add(offsets[half], input_sum, total)
                products = b.load(sums[row][half])
                if self._layout.binary_scales:
                    total = v.multiply_add(b.fsub(b.bitcast(products, v.floats), input_scale), scales[half], total)
                else:
                    total = v.multiply_add(b.sitofp(products, v.floats), b.fmul(scales[half], input_scale), total)
                b.store(total, place)
            v.keep_order()

    def _write(self, v: Vectors, given: TileArguments, totals: list[list[Any]], column_scales: list[Any]) -> None:
        b = v.b
        adds = b.icmp_signed("!=", given.add, I64(0))
        for row, places in enumerate(totals):
            out = b.add(given.out, b.mul(given.out_stride, I64(row)))
            line = v.join(*(b.fmul(b.load(places[half]), column_scales[half]) for half in HALVES))
            v.write(line, out, adds)

    def _look_up(self, v: Vectors, given: LookupArguments) -> None:
        """One column's weights as floats, to the end of the last step."""
        b = v.b
        line_floats = ir.VectorType(F32, LINE)

        def own(halves: list[Any]) -> Any:
            return b.extract_element(v.join(*halves), given.column)

        def spread(halves: list[Any]) -> Any:
            return broadcast(b, own(halves), LINE)

        panel = PanelReader(v, self._layout, 0, given)
        column_scale = spread([v.load(v.floats, given.column_scales, half * v.size) for half in HALVES])
        out = Cursor(b, given.out)
        with panel.steps() as step:
            scale = spread(panel.scales(step))
            offset = spread(panel.offsets(step)) if self._layout.has_offsets else line_floats(None)
            with panel.chunks() as lines:
                for load_line in lines:
                    word = own([b.bitcast(half, v.words) for half in load_line()])
                    levels = b.uitofp(b.bitcast(word, ir.VectorType(I8, LINE)), line_floats)
                    levels = b.fsub(levels, constant(line_floats, float(self._layout.zero)))
                    weights = b.fmul(b.fadd(b.fmul(levels, scale), offset), column_scale)
                    b.store(weights, v.pointer(line_floats, out.take(LINE * FLOAT_BYTES)), align=FLOAT_BYTES)
        b.ret_void()


class Tile(NamedTuple):
    library: native.Library  # with `multiply` and `look_up`
    dot: dots.Dot


@cache
def tile_for(layout: Layout) -> Tile:
    """For this CPU. It stays loaded."""
    library = native.cached(str(layout), lambda: native.tile_code(Emitter(layout, ISA, FEATURES).module()))
    return Tile(library, dots.choose(layout, ISA, FEATURES))


def _input_factor(v: Vectors, factors: Any, row: int, name: str, kind: Any) -> Any:
    assert FACTORS.fields
    return v.broadcast(v.load(kind, factors, row * FACTORS.itemsize + FACTORS.fields[name][1]))
