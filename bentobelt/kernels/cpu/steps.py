"""Telling a program of the step that it is to run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bentobelt.kernels.adapters import Stretch, Stretches
from bentobelt.kernels.batch import PackedStep, Span
from bentobelt.kernels.cpu import cohorts, program
from bentobelt.kernels.cpu.isa import TALL, WIDTH
from bentobelt.kernels.cpu.kv import RUN_LENGTH
from bentobelt.kernels.interface import Capacity


class CurrentStep:
    """`record` is the STEP that operations point to. This keeps alive what that points to in turn."""

    def __init__(self, capacity: Capacity, threads: int) -> None:
        self.record = np.zeros(1, program.STEP)
        self.kv_heads = 1  # of a layer, once it is known
        self.packed: PackedStep
        self._attending: cohorts.Attending
        self._stretches: list[NDArray[np.void]] = []
        self._capacity = capacity
        self._threads = threads

    def begin(self, spans: Sequence[Span]) -> None:
        packed = PackedStep.pack(spans, WIDTH, RUN_LENGTH)
        if packed.positions.max() >= self._capacity.context:  # the kernels check no bounds
            raise ValueError(f"a step is over its capacity: {self._capacity}")
        self.packed = packed
        self._attending = cohorts.arrange(packed, self.kv_heads, self._threads)
        step = self.record[0]
        step["row_count"] = len(packed.tokens)
        step["logit_row_count"] = len(packed.logit_rows)
        step["cohort_count"] = len(self._attending.cohorts)
        step["tokens"] = packed.tokens.ctypes.data
        step["positions"] = packed.positions.ctypes.data
        step["slots"] = packed.slots.ctypes.data
        step["logit_rows"] = packed.logit_rows.ctypes.data
        step["runs"] = self._attending.runs.ctypes.data
        step["cohorts"] = self._attending.cohorts.ctypes.data
        step["tables"] = packed.tables.ctypes.data

    def adapt(self, spans: Sequence[Span]) -> None:
        """Their adapters must outlive the step."""
        of_rows, of_logit_rows = self._stretches = [_records(each) for each in Stretches.find(spans, longest=TALL)]
        step = self.record[0]
        step["stretch_count"] = len(of_rows)
        step["stretches"] = of_rows.ctypes.data
        step["logit_stretch_count"] = len(of_logit_rows)
        step["logit_stretches"] = of_logit_rows.ctypes.data


def _records(stretches: list[Stretch]) -> NDArray[np.void]:
    return np.array([(each.first_row, each.rows, each.adapter.data_ptr()) for each in stretches], program.STRETCH)
