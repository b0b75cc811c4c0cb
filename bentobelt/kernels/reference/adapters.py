"""LoRA in plain PyTorch: two products for each segment of rows."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bentobelt.kernels.adapters import Segment, stacked
from bentobelt.lowrank import Update


class DenseAdapter:
    """Its sites may be matrices, or modules."""

    def __init__(self, updates: Mapping[Any, Sequence[Update]], dtype: torch.dtype, device: torch.device) -> None:
        self.sites: dict[Hashable, tuple[Tensor, Tensor]] = {}
        for site, own in updates.items():
            a, b = stacked(own)
            self.sites[site] = (a.to(device, dtype), b.to(device, dtype))
        self.nbytes = sum(a.nbytes + b.nbytes for a, b in self.sites.values())


def add_updates(site: Hashable, x: Tensor, out: Tensor, segments: Sequence[Segment]) -> None:
    """To `out`, which is the site's product with `x`."""
    for first_row, count, adapter in segments:
        if site in adapter.sites:
            a, b = adapter.sites[site]
            rows = slice(first_row, first_row + count)
            out[rows, : len(b)] += x[rows].to(a.dtype) @ a.T @ b.T
