"""How quantized weights lie in a panel, which holds `width` columns for the whole depth.

    panel   blocks, then each column's scale in float32
    block   each column's scale in float16, its offset, any multipliers [steps, width] of both, then the steps
    step    chunks, whose products are summed as integers. Each row of inputs has one scale for a step.
    chunk   one or two units, which the tile's innermost loop takes at once
    unit    16 of depth, in 4 lines. A line is two vectors of bytes: 4 of depth for each of half the columns.

A unit's 8 vectors of codes are stored in as many vectors as a code has bits. `PIECES` says where each lies.
"""

from dataclasses import dataclass
from typing import NamedTuple

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HALF_BYTES

UNIT = 16
LINE = 4
LINES = UNIT // LINE  # in a unit
BYTE = 8


class Piece(NamedTuple):
    """Some bits of a vector of codes."""

    stored: int  # which of the unit's stored vectors has them
    shift: int  # by how much they lie higher there
    mask: int  # which they are


def _whole(stored: int, bits: int, shift: int = 0) -> list[Piece]:
    return [Piece(stored, shift, 2**bits - 1)]


def _of_six(first: int) -> list[list[Piece]]:
    tops = [Piece(first, 2, 0b110000), Piece(first + 1, 4, 0b1100), Piece(first + 2, 6, 0b11)]
    return [*(_whole(first + each, 6) for each in range(3)), tops]


def _of_five(first: int) -> list[list[Piece]]:
    return [_whole(first, 5), _whole(first + 1, 5), [Piece(first, 3, 0b11100), Piece(first + 1, 6, 0b11)]]


# By bits, for each vector of codes. It is the XOR of its pieces' stored vectors, each shifted down as uint32, cut to
# the codes' bits. No piece is masked, which halves the instructions: the other bits that a shift brings along belong
# to earlier codes, and the packing has cancelled them.
PIECES = {
    4: [_whole(line, 4, shift) for line in range(LINES) for shift in (0, 4)],
    5: [*_of_five(0), *_of_five(2), _whole(4, 5), [Piece(4, 3, 0b11100), Piece(1, 4, 0b10), Piece(3, 5, 0b1)]],
    6: [*_of_six(0), *_of_six(3)],
    BYTE: [_whole(each, BYTE) for each in range(2 * LINES)],
}


@dataclass(frozen=True)
class Layout:
    """All that a tile is compiled for. A weight is (level - zero) * scale + offset, times its column's scale."""

    bits: int
    levels: tuple[int, ...] | None  # of 4-bit codes, each from 0 to 255
    zero: int
    has_offsets: bool
    multipliers: int  # in a block, which is one for each step, or none
    chunk: int  # of depth
    long_steps: bool  # whether a step may be more than one chunk

    @property
    def top_level(self) -> int:
        return max(self.levels) if self.levels else int(2**self.bits - 1)

    @property
    def binary_scales(self) -> bool:
        """Whether the inputs' scales are powers of two, as `rounding` describes. That costs them half a bit."""
        return bool(self.multipliers) and not self.long_steps

    @property
    def floats(self) -> int:
        """For each column of a block."""
        return 2 if self.has_offsets else 1

    def header_bytes(self, width: int) -> int:
        return width * self.floats * (HALF_BYTES + self.multipliers)

    def chunk_bytes(self, width: int) -> int:
        return width * self.chunk * self.bits // BYTE


@dataclass(frozen=True)
class Counts:
    """A panel's depth, which a tile is told when it runs."""

    blocks: int
    steps: int  # in a block
    chunks: int  # in a step


def panel_bytes(layout: Layout, counts: Counts, width: int) -> int:
    block = layout.header_bytes(width) + counts.steps * counts.chunks * layout.chunk_bytes(width)
    return counts.blocks * block + width * FLOAT_BYTES
