"""The two functions that read a panel of quantized weights, in LLVM IR. `layout.py` says how a panel lies.

`multiply` sums a step's products as integers, exactly. It scales that sum and adds it to a float32 total, step after
step, and so gives a row the same bits whatever other rows it has. `cpu/rounding.py` says how its inputs lie.
"""

from collections.abc import Container, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bentobelt.kernels.cpu import native
from bentobelt.kernels.cpu.calls import LookupArguments, TileArguments
from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, FEATURES, FLOAT_BYTES, ISA, Isa
from bentobelt.kernels.cpu.quantized import dots
from bentobelt.kernels.cpu.quantized.layout import LINE, LINES, UNIT, Layout
from bentobelt.kernels.cpu.quantized.reader import HALVES, Cursor, PanelReader, Scales
from bentobelt.kernels.cpu.records import FACTORS
from bentobelt.kernels.cpu.vectors import F32, I8, I32, I64, Vectors, begin_function, broadcast, constant


class RowArray:
    """Two vectors in memory for each row."""

    def __init__(self, v: Vectors, kind: Any, rows: int) -> None:
        self._b = v.b
        self._array = v.variable(ir.ArrayType(ir.ArrayType(kind, len(HALVES)), rows), in_memory=True)

    def __getitem__(self, row: Any) -> list[Any]:
        return [self._b.gep(self._array, [I64(0), row, I64(half)]) for half in HALVES]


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
        for rows in v.cases(given.rows, range(1, self._dot.register_rows + 1)):
            self._multiply(v, given, rows)
        if isinstance(self._dot, dots.BytePairs) and self._dot.rows > self._dot.register_rows:
            with v.b.if_then(v.b.icmp_signed(">", given.rows, I64(self._dot.register_rows))):
                self._multiply_row_by_row(v, given, self._dot)
        v.b.ret_void()
        v = self._begin(module, "look_up", len(LookupArguments._fields))
        self._look_up(v, LookupArguments._make(v.b.function.args))
        return module

    def _begin(self, module: ir.Module, name: str, arguments: int) -> Vectors:
        return Vectors(begin_function(module, name, arguments), self._isa.lanes, self._features)

    def _multiply(self, v: Vectors, given: TileArguments, rows: int) -> None:
        """Registers hold every row's sums, while the lines pass."""
        b = v.b
        dot = self._dot
        panel = PanelReader(v, self._layout, dot.shift, given)
        inputs, factors, ahead = (Cursor(b, each) for each in (given.inputs, given.factors, given.ahead))
        totals = [[v.variable(v.floats, dot.totals_in_memory) for _ in HALVES] for _ in range(rows)]
        sums_in_memory = dot.sums_in_memory and 2 * rows > dot.register_rows + 1  # fewer leave registers for them
        sums = [[v.variable(v.words, sums_in_memory) for _ in HALVES] for _ in range(rows)]
        for places in totals:
            _store(v, [v.floats(None)] * 2, places)

        with panel.steps() as step:
            step_factors = factors.take(rows * FACTORS.itemsize)
            for row, places in enumerate(sums):
                _store(v, self._first_sums(v, step_factors, I64(row)), places)
            with panel.chunks() as lines:
                self._prefetch(v, ahead.take(given.pace))
                chunk_inputs = inputs.take(rows * self._layout.chunk * dot.input_bytes)
                dot.add_chunk(v, lines, partial(self._load_input, v, chunk_inputs, rows), sums)
            scales = panel.scales(step)
            for row in range(rows):
                self._add_step(v, scales, step_factors, I64(row), _load(v, sums[row]), totals[row])
                v.keep_order()
        column_scales = panel.column_scales()
        for row in range(rows):
            _write(v, given, I64(row), totals[row], column_scales)

    def _multiply_row_by_row(self, v: Vectors, given: TileArguments, dot: dots.BytePairs) -> None:
        """Registers hold a unit's levels, while the rows pass. So more rows than they can hold share its unpacking."""
        b = v.b
        long_steps = self._layout.long_steps
        panel = PanelReader(v, self._layout, dot.shift, given)
        inputs, factors, ahead = (Cursor(b, each) for each in (given.inputs, given.factors, given.ahead))
        totals, sums, unfinished = (RowArray(v, kind, dot.rows) for kind in (v.floats, v.words, v.shorts))

        def rows() -> Iterator[Any]:
            with cgutils.for_range(b, given.rows) as row:
                yield row.index

        def add_unit(lines: list[dots.LoadLine], first: int) -> None:
            """The unit's lines are those of a chunk from the `first` on."""
            stop = first + LINES
            begins_step = not long_steps and first < dot.span
            scales = panel.scales(step) if stop == len(lines) and not long_steps else None
            levels = [[v.pin(half) for half in load_line()] for load_line in lines[first:stop]]
            unit_inputs = inputs.take(b.mul(given.rows, I64(UNIT)))
            for row in rows():
                own_inputs = b.add(unit_inputs, b.mul(row, I64(UNIT)))
                begun = _load(v, unfinished[row]) if first % dot.span else None
                if stop % dot.span:
                    _store(v, next(dot.spans(v, levels, own_inputs, begun)), unfinished[row])
                    continue
                own = self._first_sums(v, step_factors, row) if begins_step else _load(v, sums[row])
                for span in dot.spans(v, levels, own_inputs, begun):
                    own = [v.pin(dot.add_span(v, *pair)) for pair in zip(own, span, strict=True)]
                if scales:
                    self._add_step(v, scales, step_factors, row, own, totals[row])
                else:
                    _store(v, own, sums[row])

        for row in rows():
            _store(v, [v.floats(None)] * 2, totals[row])
        with panel.steps() as step:
            step_factors = factors.take(b.mul(given.rows, I64(FACTORS.itemsize)))
            if long_steps:
                for row in rows():
                    _store(v, self._first_sums(v, step_factors, row), sums[row])
            with panel.chunks() as lines:
                self._prefetch(v, ahead.take(given.pace))
                for first in range(0, len(lines), LINES):
                    add_unit(lines, first)
            if long_steps:
                scales = panel.scales(step)
                for row in rows():
                    self._add_step(v, scales, step_factors, row, _load(v, sums[row]), totals[row])
        column_scales = panel.column_scales()
        for row in rows():
            _write(v, given, row, totals[row], column_scales)

    def _first_sums(self, v: Vectors, factors: Any, row: Any) -> list[Any]:
        if self._layout.zero == self._dot.shift and not self._layout.binary_scales:
            return [v.words(None)] * 2
        return [_input_factor(v, factors, row, "start", I32)] * 2

    def _load_input(self, v: Vectors, chunk_inputs: Any, rows: int, row: int, line: int, word: int) -> Any:
        unit, line = divmod(line, LINES)
        first = (unit * rows + row) * UNIT + line * LINE
        return v.broadcast(v.load(I32, chunk_inputs, first * self._dot.input_bytes + word * LINE))

    def _prefetch(self, v: Vectors, address: Any) -> None:
        """As much as a chunk and its share of a header can be."""
        layout = self._layout
        size = layout.chunk_bytes(self._isa.width)
        size += layout.header_bytes(self._isa.width) // max(1, layout.multipliers)
        for offset in range(0, size, CACHE_LINE_BYTES):
            v.prefetch(address, offset)

    def _add_step(self, v: Vectors, step: Scales, factors: Any, row: Any, sums: list[Any], totals: list[Any]) -> None:
        """`totals` are where the row's are."""
        b = v.b
        input_scale = _input_factor(v, factors, row, "scale", F32)
        input_sum = _input_factor(v, factors, row, "sum", F32)
        for half, (products, scale, place) in enumerate(zip(sums, step.scales, totals, strict=True)):
            total = b.load(place)
            if step.offsets:
                total = v.multiply_add(step.offsets[half], input_sum, total)
            if self._layout.binary_scales:
                total = v.multiply_add(b.fsub(b.bitcast(products, v.floats), input_scale), scale, total)
            else:
                total = v.multiply_add(b.sitofp(products, v.floats), b.fmul(scale, input_scale), total)
            b.store(total, place)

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
            scales, offsets = panel.scales(step)
            scale = spread(scales)
            offset = spread(offsets) if offsets else line_floats(None)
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


def _input_factor(v: Vectors, factors: Any, row: Any, name: str, kind: Any) -> Any:
    assert FACTORS.fields
    own = v.b.add(factors, v.b.mul(row, I64(FACTORS.itemsize)))
    return v.broadcast(v.load(kind, own, FACTORS.fields[name][1]))


def _load(v: Vectors, places: list[Any]) -> list[Any]:
    return [v.b.load(place) for place in places]


def _store(v: Vectors, halves: list[Any], places: list[Any]) -> None:
    for half, place in zip(halves, places, strict=True):
        v.b.store(half, place)


def _write(v: Vectors, given: TileArguments, row: Any, totals: list[Any], column_scales: list[Any]) -> None:
    b = v.b
    line = v.join(*map(b.fmul, _load(v, totals), column_scales))
    v.write(line, b.add(given.out, b.mul(given.out_stride, row)), b.icmp_signed("!=", given.add, I64(0)))
