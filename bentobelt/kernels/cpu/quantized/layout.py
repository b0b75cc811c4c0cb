"""How quantized weights lie in a panel, which holds `width` columns for the whole depth.

    panel   blocks, then each column's scale in float32
    block   each column's scale in float16, its offset, any multipliers [steps, width] of both, then the steps
    step    chunks, whose products are summed as integers. Each row of inputs has one scale for a step.
    chunk   one or two units, which the tile's innermost loop takes at once
    unit    16 of depth, in 4 lines. A line is two vectors of bytes: 4 of depth for each of half the columns.

At 8 bits, a unit is its 8 vectors. With fewer, each line is one vector that has the first half's low nibbles and the
second's above them. One more vector for each further bit follows, in whose bytes the 8 vectors' high bits lie in turn.
"""

from dataclasses import dataclass

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HALF_BYTES

UNIT = 16
LINE = 4
LINES = UNIT // LINE  # in a unit
NIBBLE = 4
BYTE = 8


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
