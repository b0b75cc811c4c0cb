"""The ways to sum products of levels and 8-bit inputs. All are exact, so all give the same sums."""

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

from bentobelt.kernels.cpu import vectors
from bentobelt.kernels.cpu.isa import Isa
from bentobelt.kernels.cpu.quantized.layout import Layout
from bentobelt.kernels.cpu.vectors import Instruction, Vectors, constant

MAX_INPUT = 127
MAX_INT16 = 32_767
MAX_INT8 = 127
MIN_ROWS = 6  # that share the unpacking of a line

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
        self.rows = isa.rows  # of a tile
        # Short steps add to the float totals so often that a tall tile does better to give them half its registers.
        self.totals_in_memory = layout.long_steps or isa.rows < 2 * MIN_ROWS
        if not self.totals_in_memory:
            self.rows //= 2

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
        self.rows = isa.rows - 1  # a mask and a table need registers
        if layout.top_level > MAX_INT8:
            self.shift = MAX_INT8 + 1

    def _add(self, v: Vectors, total: Any, levels: Any, x: Any) -> Any:
        assert self.instruction
        return v.apply(self.instruction, v.words, total, levels, v.b.bitcast(x, v.bytes))


class BytePairs(Dot):
    """For small levels: pairs of products are summed in int16, over as many lines as cannot overflow."""

    def __init__(self, instruction: Instruction, layout: Layout, isa: Isa) -> None:
        super().__init__(instruction, layout, isa)
        self.rows = isa.rows - 1
        self.totals_in_memory = True
        self.span = MAX_INT16 // (2 * MAX_INPUT * max(1, layout.top_level))
        self.sums_in_memory = layout.long_steps or self.span * 4 < layout.chunk

    def add_chunk(self, v: Vectors, lines: Sequence[LoadLine], load_input: LoadInput, sums: Sums) -> None:
        assert self.instruction
        b = v.b
        for first in range(0, len(lines), self.span):
            last = min(first + self.span, len(lines)) - 1
            partial = [[v.shorts(None), v.shorts(None)] for _ in sums]
            for line in range(first, last + 1):
                levels = lines[line]()
                for row, places in enumerate(sums):
                    x = b.bitcast(load_input(row, line, 0), v.bytes)
                    for half, place in enumerate(places):
                        products = v.apply(self.instruction, v.shorts, levels[half], x)
                        partial[row][half] = v.pin(b.add(partial[row][half], products))
                        if line == last:
                            b.store(v.add_short_pairs(b.load(place), partial[row][half], constant(v.shorts, 1)), place)
                    v.keep_order()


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
