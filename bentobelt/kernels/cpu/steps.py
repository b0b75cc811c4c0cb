"""Telling the kernels of the step that they are to run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bentobelt.kernels.adapters import Segment, Segments
from bentobelt.kernels.batch import PackedStep, Span
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.cpu import prefix_groups, records
from bentobelt.kernels.cpu.isa import TALL, WIDTH
from bentobelt.kernels.cpu.kv import RUN_LENGTH
from bentobelt.kernels.cpu.workspace import Workspace
from bentobelt.kernels.interface import Capacity


class CurrentStep:
    """It fills in a workspace's STEP, and keeps alive what that points to."""

    def __init__(self, workspace: Workspace, layout: CacheLayout, capacity: Capacity) -> None:
        self.packed: PackedStep
        self.last_position = 0
        self.attending: prefix_groups.Attending
        self._segments: list[NDArray[np.void]] = []
        self._image_features: NDArray[np.float32] | None = None
        self._step = workspace.step[0]
        self._threads = workspace.thread_pool.threads
        self._layout = layout
        self._kv_heads = min((layer.cache.kv_heads for layer in layout.layers), default=1)
        self._capacity = capacity

    def begin(self, spans: Sequence[Span]) -> None:
        capacity = self._capacity
        packed = PackedStep.pack(spans, self._layout, WIDTH, RUN_LENGTH, capacity.context)
        self.last_position = max([span.start + len(span.tokens) for span in spans]) - 1
        lacks_slots = capacity.state_slots and packed.highest_state_slot >= capacity.state_slots
        if self.last_position >= capacity.context or len(packed.tokens) > capacity.step_tokens or lacks_slots:
            raise ValueError(f"a step is over its capacity: {self._capacity}")  # the kernels check no bounds
        self.packed = packed
        self.attending = prefix_groups.arrange(packed, self._layout.windows[0], self._kv_heads, self._threads)
        step = self._step
        step["logit_row_count"] = len(packed.logit_rows)
        step["run_count"] = packed.runs.shape[1]
        step["prefix_group_count"] = len(self.attending.prefix_groups)
        step["tokens"] = packed.tokens.ctypes.data
        step["positions"] = packed.positions.ctypes.data
        step["slots"] = packed.slots.ctypes.data
        step["selected_rows"] = packed.logit_rows.ctypes.data
        step["previous_rows"] = packed.previous_rows.ctypes.data
        step["runs"] = self.attending.runs.ctypes.data
        step["prefix_groups"] = self.attending.prefix_groups.ctypes.data
        step["span_count"] = len(packed.spans)
        step["spans"] = packed.spans.ctypes.data
        step["saves"] = packed.saves.ctypes.data
        step["tables"] = packed.tables.ctypes.data
        step["image_row_count"] = len(packed.images.rows) if packed.images else 0
        if packed.images:
            self._image_features = np.concatenate([each.numpy() for each in packed.images.features])
            step["image_rows"] = packed.images.rows.ctypes.data
            step["image_features"] = self._image_features.ctypes.data
            step["image_features_stride"] = self._image_features.strides[0]
            step["sees_until"] = packed.images.sees_until.ctypes.data

    def adapt(self, spans: Sequence[Span]) -> None:
        """Their adapters must outlive the step."""
        of_rows, of_logit_rows = self._segments = [_records(each) for each in Segments.find(spans, longest=TALL)]
        step = self._step
        step["segment_count"] = len(of_rows)
        step["segments"] = of_rows.ctypes.data
        step["logit_segment_count"] = len(of_logit_rows)
        step["logit_segments"] = of_logit_rows.ctypes.data


def _records(segments: list[Segment]) -> NDArray[np.void]:
    return np.array([(each.first_row, each.rows, each.adapter.data_ptr()) for each in segments], records.SEGMENT)
