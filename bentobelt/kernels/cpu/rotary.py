"""RoPE's cosines and sines, which are worked out only as far as any text has reached."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.graph.nodes import Rotary
from bentobelt.kernels.cpu.isa import FLOAT_BYTES, round_up
from bentobelt.kernels.cpu.memory import pages

PIECE = 1024  # positions that are filled together, so that their bits do not depend on when they were first needed


class RotaryTables:
    def __init__(self, rotaries: Iterable[Rotary], context: int) -> None:
        rows = round_up(context, PIECE)
        self.tables = {
            each: pages(rows * each.dim * FLOAT_BYTES).view(torch.float32).view(rows, -1) for each in rotaries
        }
        self._filled = 0

    def fill(self, last_position: int) -> None:
        while self._filled <= last_position:
            for rotary, table in self.tables.items():
                table[self._filled : self._filled + PIECE] = rotary.table(self._filled, self._filled + PIECE)
            self._filled += PIECE

    def fill_spare(self, first: int, positions: NDArray[np.int32]) -> None:
        """The rows from `first` on get the turns for M-RoPE's positions. It comes after `fill`."""
        for rotary, table in self.tables.items():
            table.numpy()[first : first + len(positions)] = table.numpy()[rotary.picks(positions)]
