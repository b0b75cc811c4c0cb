"""Trying this device's products on each kind of weight that a model has, which its tiny float32 copy has not."""

import functools

import torch

from bentobelt.errors import Unsupported
from bentobelt.kernels.interface import Backend
from bentobelt.loading import backends
from bentobelt.quantized import Quantized, Transform, Weight, as_floats

OUTPUTS = 64
ROW_COUNTS = (1, 40)  # a stream and a prompt may take different kernels
TOLERANCE = 0.1  # of the product's length


class WeightCheck:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._passed: set[object] = set()

    def check(self, weight: Weight) -> None:
        """Raises Unsupported if this kind gives wrong products. Each is tried only once."""
        kind = _kind(weight)
        if kind in self._passed:
            return
        sample = weight[:OUTPUTS]
        floats = as_floats(sample).float()
        matrix = self._backend.matrix(sample)
        for rows in ROW_COUNTS:
            x = torch.randn(rows, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
            expected = x @ floats.T
            if not expected.isfinite().all():
                raise Unsupported("some of its weights are not finite numbers")
            found = self._backend.multiply(x.to(self._device), matrix).float().cpu()
            if not (found - expected).norm() <= TOLERANCE * expected.norm():
                described = f"{weight.bits} bits" if isinstance(weight, Quantized) else self._dtype
                raise Unsupported(f"on {self._device}, our kernels for weights in {described} fail their check")
        self._passed.add(kind)

    @functools.cached_property
    def _backend(self) -> Backend:
        return backends.for_products(self._dtype, self._device, threads=1)


def _kind(weight: Weight) -> object:
    if not isinstance(weight, Quantized):
        return "floats"
    transform = weight.transform or Transform()
    group = 0 if weight.group == weight.shape[1] else weight.group
    present = [each is not None for each in (weight.offsets, weight.scale_multipliers, transform.order)]
    return (weight.bits, group, weight.zero, weight.levels, transform.rotation, *present)
