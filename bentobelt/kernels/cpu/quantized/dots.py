"""The ways to sum products of levels and 8-bit inputs. All are exact, so all give the same sums."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

from bentobelt.kernels.cpu import vectors
from bentobelt.kernels.cpu.isa import Isa
from bentobelt.kernels.cpu.quantized.layout import LINE, LINES, Layout
from bentobelt.kernels.cpu.vectors import I32, Instruction, Vectors, constant

MAX_INPUT = 127
MAX_INT16 = 32_767
MAX_INT8 = 127
MIN_ROWS = 6  # that share the unpacking of a line
MAX_ROWS = 16  # of a tile whose sums are in memory

Sums: TypeAlias = list[list[Any]]  # where they are: two vectors of int32 for each row
LoadLine: TypeAlias = Callable[[], list[Any]]  # its two vectors of levels
LoadInput: TypeAlias = Callable[[int, int, int], Any]  # 4 bytes, broadcast, by row, by line, and by which 4 of those


class Dot:
    """One instruction for four products."""

    input_bytes = 1
    shift = 0  # what is taken from every level before it is multiplied
    sums_in_memory = False

    def __init__(self, instruction: Instruction | None, layout: Layout, isa: Isa) -> None:
        self.instruction = instruction
        self.register_rows = isa.rows  # whose sums the registers hold at once
        # Short steps add to the float totals so often that a tall tile does better to give them half its registers.
        self.totals_in_memory = layout.long_steps or isa.rows < 2 * MIN_ROWS
        if not self.totals_in_memory:
            self.register_rows //= 2

    @property
    def rows(self) -> int:
        """Of a tile."""
        return self.register_rows

    def add_chunk(self, v: Vectors, lines: Sequence[LoadLine], load_input: LoadInput, sums: Sums) -> None:
        for line, load_line in enumerate(lines):
            levels = load_line()
            for row, places in enumerate(sums):
                x = load_input(row, line, 0)
                for half, place in zip(levels, places, strict=True):
                    v.b.store(v.pin(self._add(v, v.b.load(place), half, x)), place)
                v.keep_order()  # or LLVM would load every row first, and run out of registers

    def _add(self, v: Vectors, total: Any, levels: Any, x: Any) -> Any:
        assert self.instruction
        return v.apply(self.instruction, v.words, total, v.b.bitcast(levels, v.words), x)


class SignedDot(Dot):
    """Arm's, for which the levels must be signed too."""

    def __init__(self, instruction: Instruction, layout: Layout, isa: Isa) -> None:
        super().__init__(instruction, layout, isa)
        self.register_rows = isa.rows - 1  # a mask and a table need registers
        if layout.top_level > MAX_INT8:
            self.shift = MAX_INT8 + 1

    def _add(self, v: Vectors, total: Any, levels: Any, x: Any) -> Any:
        assert self.instruction
        return v.apply(self.instruction, v.words, total, levels, v.b.bitcast(x, v.bytes))


class BytePairs(Dot):
    """For small levels: pairs of products are summed in int16, over as many lines as cannot overflow."""

    def __init__(self, instruction: Instruction, layout: Layout, isa: Isa) -> None:
        super().__init__(instruction, layout, isa)
        self.register_rows = isa.rows - 1
        self.totals_in_memory = True
        most = min(layout.chunk // LINE, MAX_INT16 // (2 * MAX_INPUT * max(1, layout.top_level)))
        self.span: int = 2 ** (most.bit_length() - 1)  # in lines. It divides a chunk
        self.sums_in_memory = layout.long_steps or self.span * LINE < layout.chunk

    @property
    def rows(self) -> int:
        return MAX_ROWS if self.register_rows < MIN_ROWS else self.register_rows

    def add_chunk(self, v: Vectors, lines: Sequence[LoadLine], load_input: LoadInput, sums: Sums) -> None:
        for first in range(0, len(lines), self.span):
            partial = [[v.shorts(None), v.shorts(None)] for _ in sums]
            for line in range(first, first + self.span):
                levels = lines[line]()
                for row, places in enumerate(sums):
                    x = load_input(row, line, 0)
                    for half, place in enumerate(places):
                        partial[row][half] = self._add(v, partial[row][half], levels[half], x)
                        if line == first + self.span - 1:
                            v.b.store(self.add_span(v, v.b.load(place), partial[row][half]), place)
                    v.keep_order()

    def spans(self, v: Vectors, unit: list[list[Any]], inputs: Any, begun: list[Any] | None) -> Iterator[list[Any]]:
        """One row's sums in int16, for each span of a unit's levels. If a span is longer, they go on from `begun`."""
        for first in range(0, LINES, self.span):
            partial = begun or [v.shorts(None), v.shorts(None)]
            for line in range(first, min(first + self.span, LINES)):
                x = v.broadcast(v.load(I32, inputs, line * LINE))
                partial = [self._add(v, total, half, x) for total, half in zip(partial, unit[line], strict=True)]
            yield partial

    def add_span(self, v: Vectors, total: Any, span: Any) -> Any:
        return v.add_short_pairs(total, span, constant(v.shorts, 1))

    def _add(self, v: Vectors, total: Any, levels: Any, x: Any) -> Any:
        assert self.instruction
        return v.pin(v.b.add(total, v.apply(self.instruction, v.shorts, levels, v.b.bitcast(x, v.bytes))))


class ShortPairs(Dot):
    """Levels are widened to int16, the even ones of a line and then the odd. The inputs are int16, in that order."""

    input_bytes = 2

    def add_chunk(self, v: Vectors, lines: Sequence[LoadLine], load_input: LoadInput, sums: Sums) -> None:
        b = v.b
        for line, load_line in enumerate(lines):
            for parity in (0, 1):
                pairs = [b.bitcast(half, v.shorts) for half in load_line()]
                if parity:
                    levels = [b.lshr(half, constant(v.shorts, 8)) for half in pairs]
                else:
                    levels = [b.and_(half, constant(v.shorts, 0xFF)) for half in pairs]
                for row, places in enumerate(sums):
                    x = load_input(row, line, parity)
                    for half, place in zip(levels, places, strict=True):
                        b.store(v.pin(v.add_short_pairs(b.load(place), half, x)), place)
                    v.keep_order()


def choose(layout: Layout, isa: Isa, features: Container[str]) -> Dot:
    if instruction := vectors.widest(vectors.UNSIGNED_DOTS, features, isa.lanes):
        return Dot(instruction, layout, isa)
    if instruction := vectors.widest(vectors.SIGNED_DOTS, features, isa.lanes):
        return SignedDot(instruction, layout, isa)
    instruction = vectors.widest(vectors.BYTE_PAIRS, features, isa.lanes)
    if instruction and layout.top_level <= MAX_INT8:
        return BytePairs(instruction, layout, isa)
    return ShortPairs(None, layout, isa)
