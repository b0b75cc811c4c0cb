"""Launching the kernels of `lowrank.py`. Their inputs keep their addresses, so that graphs can hold them."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
import triton
from torch import Tensor

from bentobelt.kernels.adapters import MAX_SITE_RANKS, Segment, Segments, SiteWeights, pack, stacked
from bentobelt.kernels.cuda import lowrank
from bentobelt.kernels.cuda.products import CHECK_TOLERANCE
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.self_check import passes
from bentobelt.kernels.transfers import to_device
from bentobelt.lowrank import Update

TILE_ROWS = 16
TILE_INPUTS = 64
PANEL_COLUMNS = 128
FEW_ROWS = 256  # these split their inputs too, so that every multiprocessor has weights to read
SPLITS = 8


class TritonAdapters:
    def __init__(self, dtype: torch.dtype, device: torch.device, capacity: Capacity) -> None:
        self._dtype = dtype
        self._device = device
        max_segments = capacity.sequences + capacity.step_tokens // TILE_ROWS
        self._table = torch.zeros(2, max_segments, len(Segment._fields), dtype=torch.int64, device=device)

    @cached_property
    def work(self) -> bool:
        """Whether the kernels build, and agree with PyTorch."""
        return all(passes("Triton's kernels for adapters", partial(self._check, rows)) for rows in (3, FEW_ROWS + 1))

    def pack(self, updates: Mapping[int, Sequence[Update]], site_count: int) -> Tensor:
        """`updates` are by the numbers of their sites."""

        def allocate(size: int) -> Tensor:
            return torch.empty(size, dtype=torch.uint8, device=self._device)

        sites = (SiteWeights(number, *stacked(own)) for number, own in updates.items())
        return pack(sites, site_count, PANEL_COLUMNS, self._dtype, allocate)

    def begin(self, segments: Segments) -> None:
        table = np.zeros(self._table.shape, np.int64)
        for rows, own in zip(table, segments, strict=True):
            for index, segment in enumerate(own):
                rows[index] = (segment.first_row, segment.rows, segment.adapter.data_ptr())
        to_device(table, self._device, into=self._table)

    def add_updates(self, site: int, x: Tensor, out: Tensor, on_logit_rows: bool, spans: int) -> None:
        """The step has no more than this many `spans`."""
        segment_count = min(len(x), spans + len(x) // TILE_ROWS, self._table.shape[1])
        _launch(site, x, out, self._table[int(on_logit_rows), :segment_count])

    def _check(self, rows: int) -> None:
        chance = np.random.default_rng(0)
        a, b, x = (chance.normal(0, 0.25, shape).astype(np.float32) for shape in ((20, 150), (140, 20), (rows, 150)))
        adapter = self.pack({1: [Update(a, b, column=10)]}, site_count=2)
        segments = torch.tensor([[1, 2, adapter.data_ptr()]], device=self._device)
        out = torch.ones(rows, 160, dtype=self._dtype, device=self._device)
        _launch(1, torch.from_numpy(x).to(self._device, self._dtype), out, segments)
        expected = torch.ones(rows, 160)
        expected[1:3, 10:150] += torch.from_numpy(x[1:3] @ a.T @ b.T)
        if not (out.float().cpu() - expected).norm() <= CHECK_TOLERANCE * expected[1:3].norm():
            raise ValueError("their results are wrong")


def _launch(site: int, x: Tensor, out: Tensor, segments: Tensor) -> None:
    if not len(segments):
        return
    rows, inputs = x.shape
    outputs = out.shape[1]
    splits = SPLITS if rows <= FEW_ROWS else 1
    shrunk = x.new_empty(splits, rows, MAX_SITE_RANKS, dtype=torch.float32)
    tiling = {"SPLITS": splits, "TILE_ROWS": TILE_ROWS}
    lowrank.shrink[len(segments), splits](
        x.contiguous(), shrunk, segments, site, rows, INPUTS=inputs, TILE_INPUTS=TILE_INPUTS, **tiling
    )
    lowrank.expand[len(segments), triton.cdiv(outputs, PANEL_COLUMNS)](
        shrunk, out, segments, site, rows, outputs, TILE_OUTPUTS=PANEL_COLUMNS, **tiling
    )
